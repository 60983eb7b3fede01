"""The keys under `[manager]`, as `plugin.py` reads them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Options:
    queue: str = "default"
    application_name: str = ""
    tags: Sequence[str] = ()
    node_label: str = ""
    staging_dir: str = ""
    principal: str = ""
    keytab: str = ""

"""The settings that a `[manager]` table becomes. `autoscaler.plugins.settings` reads the table.

The fields of `LocalSettings` and `ClusterSettings` are hashed into a running manager's lock file. Adding, removing or
renaming one would make an upgraded pool warn that the manager's settings have changed.
"""

from __future__ import annotations

import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from autoscaler.config import parsers
from autoscaler.model.errors import InvalidInput, quoted
from autoscaler.model.protocol import Node


@dataclass(frozen=True, slots=True)
class LocalSettings:
    """The settings of the backend that runs containers as processes on this machine."""

    memory_mb: int = 0
    """The memory to share among containers; 0 means all that the machine has. Unused if there are `nodes`."""
    nodes: tuple[Node, ...] = ()
    memory_enforcement: str = "auto"
    """"cgroup", "watch", or "auto" for a cgroup where one can be made."""
    log_dir: str = ""
    log_limit_mb: int = 64
    """The most output kept of each stream of each container; 0 keeps everything, of every container."""
    kind: str = "local"


@dataclass(frozen=True, slots=True)
class ClusterSettings:
    """The settings of a backend that has a `Driver`. The log fields are as in `LocalSettings`."""

    kind: str
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The plug-in's own keys that the user gave, as values that JSON can hold."""
    log_dir: str = ""
    log_limit_mb: int = 64


BackendSettings = LocalSettings | ClusterSettings


def ip_address(value: object) -> str:
    text = parsers.text(value)
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        raise InvalidInput(f"{quoted(text)} is not an IP address") from None

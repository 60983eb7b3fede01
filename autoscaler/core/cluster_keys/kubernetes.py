"""The `[manager]` keys of `kind = "kubernetes"`."""

from __future__ import annotations

from autoscaler.core import values

READERS: dict[str, values.Reader] = {"namespace": values.text}
PATH_KEYS: tuple[str, ...] = ()

"""The `[manager]` table of a pool file."""

from __future__ import annotations

from dataclasses import dataclass

from autoscaler.core.resources import Node


@dataclass(frozen=True, slots=True)
class LocalSettings:
    memory_mb: int = 0
    """The memory to share out; 0 means all that the machine has. Unused if there are `nodes`."""
    nodes: tuple[Node, ...] = ()
    memory_enforcement: str = "auto"
    """"cgroup", "watch", or "auto" for a cgroup where one can be made."""
    log_dir: str = ""
    log_limit_mb: int = 64
    """The most output kept of each stream of each container; 0 keeps everything, of every container."""

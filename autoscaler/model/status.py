"""A pool as callers see it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from autoscaler.model.events import Event


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    name: str
    index: int
    state: str
    attempt: int
    memory_mb: int
    failures: int = 0
    node: str = ""
    container_id: int = 0
    """Its latest container, which may have ended."""
    native_id: str = ""
    """What the manager calls its running container: the process id, on the local one."""
    waiting_for: str = ""
    last_exit: str = ""
    health: str = "unknown"
    """"healthy", "unhealthy" or "unknown"."""
    version: int = 0
    """That of its container; 0 if it has none."""
    address: str = ""
    outgoing_native_id: str = ""
    """In a rollout, that of the old container which runs beside the new one."""


@dataclass(frozen=True, slots=True)
class ProfileStatus:
    name: str
    set_point: int
    ready: int
    """Workers that are running and healthy, or done."""
    memory_mb: int
    cap_mb: int
    states: Mapping[str, int] = field(default_factory=dict)
    """How many workers are in each state that has any."""
    peak_mb: int = 0
    """The most that any ended container used."""
    replacements: Mapping[str, int] = field(default_factory=dict)
    """How many containers were replaced, by cause."""
    waiting_for: str = ""
    timestamp: int | None = None
    """That of its last directive."""
    expires_at: float | None = None
    workers: Sequence[WorkerStatus] = ()
    version: int = 1
    rollout: str = ""
    """"rolling", "paused" or "rolling_back" while one is under way; "rolled_back" until the next update."""
    outdated: int = 0
    """Containers of other versions that are still there."""
    gang: str = ""
    """"queued" or "reserving" until it starts; then "formed", "timed_out" (soft) or "failed" (hard)."""
    policy: str = ""
    """For people: what the policy that sizes it is doing, if it has one."""
    holding: bool = False
    """Whether that policy's reports have stopped, so that the size stays as it is."""


@dataclass(frozen=True, slots=True)
class NodeStatus:
    id: str
    """Its name, as constraints and the node methods take it."""
    memory_mb: int = 0
    labels: Mapping[str, str] = field(default_factory=dict)
    state: str = "active"
    """"active", "paused" or "draining"."""
    hostname: str = ""
    role: str = ""
    ip: str = ""


@dataclass(frozen=True, slots=True)
class PoolStatus:
    name: str
    state: str
    """"running", "stopping", "stopped" or "halted"."""
    manager: str
    memory_enforcement: str = ""
    log_location: str = ""
    problem: str = ""
    """What ails the pool as a whole, such as an unreachable manager."""
    avoided_nodes: Sequence[str] = ()
    profiles: Mapping[str, ProfileStatus] = field(default_factory=dict)
    nodes: Sequence[NodeStatus] = ()
    """Listed with the workers."""


@dataclass(frozen=True, slots=True)
class Explanation:
    """A worker's story so far, and what it waits for."""

    worker: WorkerStatus
    events: Sequence[Event] = ()


@dataclass(frozen=True, slots=True)
class OutputLine:
    """A line that a worker wrote, without its line end."""

    worker: str
    text: str
    stderr: bool = False

"""What passes between workflows and the activities. Histories store it, so names and fields must stay readable."""

from dataclasses import dataclass, field

SCALE = "autoscaler.scale"
WAIT_READY = "autoscaler.wait_ready"
WAIT_DONE = "autoscaler.wait_done"


@dataclass(frozen=True)
class ScaleRequest:
    profile: str
    workers: int
    timestamp: int
    """Epoch milliseconds, fixed in the workflow, so that every attempt sends the same directive."""
    ttl_seconds: float | None = None


@dataclass(frozen=True)
class ScaleResult:
    timestamp: int
    superseded: bool = False
    """A later directive got there first, so this one was not applied."""
    repeated: bool = False
    """An earlier attempt had applied it, so this one changed nothing."""
    notes: list[str] = field(default_factory=list)
    """Warnings for people."""


@dataclass(frozen=True)
class WaitRequest:
    profile: str
    timeout_seconds: float | None = None

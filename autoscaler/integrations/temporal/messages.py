"""The activities' names, arguments and results. Workflow histories store them, so they must stay compatible."""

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
    """The result of `WorkflowPool.scale`."""

    timestamp: int
    superseded: bool = False
    """Whether a later directive arrived first, so that this one was not applied."""
    repeated: bool = False
    """Whether an earlier attempt had already applied the directive, so that this one changed nothing."""
    notes: list[str] = field(default_factory=list)
    """Human-readable warnings."""


@dataclass(frozen=True)
class WaitRequest:
    profile: str
    timeout_seconds: float | None = None

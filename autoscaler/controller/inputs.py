"""What a controller can be told."""

from __future__ import annotations

from dataclasses import dataclass

from autoscaler.core.commands import Command
from autoscaler.model.errors import AutoscalerError
from autoscaler.model.protocol import ManagerInfo, Update


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    command: Command
    request_id: str = ""


@dataclass(frozen=True, slots=True)
class Registered:
    manager: ManagerInfo


@dataclass(frozen=True, slots=True)
class Unreachable:
    """The manager does not answer, and is being tried again. The next update ends that."""

    error: AutoscalerError
    sending: bool = False
    """Whether it is a call that fails, not the watch. Then an update proves nothing, and only `Sent` ends it."""


@dataclass(frozen=True, slots=True)
class Sent:
    """A call has got through, after some that failed."""


@dataclass(frozen=True, slots=True)
class Rejected:
    """The manager refused a call in a way that no retry can mend."""

    error: AutoscalerError


@dataclass(frozen=True, slots=True)
class Stop:
    pass


Input = Call | Registered | Update | Unreachable | Sent | Rejected | Stop

"""What callers can ask of a pool, and what they get back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from autoscaler.config.directive import Directive
from autoscaler.config.profile import InitialProfile
from autoscaler.model.protocol import value_type


@dataclass(frozen=True, slots=True)
class Apply:
    directives: tuple[Directive, ...]


@dataclass(frozen=True, slots=True)
class Rerun:
    profile: str


@dataclass(frozen=True, slots=True)
class Remove:
    profile: str


@value_type
class WorkerHeartbeat:
    worker: str
    healthy: bool | None = None
    busy: bool | None = None
    attempt: int | None = None
    """If given, a report about any other attempt is ignored."""
    listens: bool = False
    """Marks the container as one that learns of its dismissal, and then exits by itself."""


@value_type
class ReportDemand:
    profile: str
    backlog: int
    busy: Mapping[str, int | None] | None = None
    """The tasks that each worker holds, where None is a full load. If not given, the workers' own reports count."""


@dataclass(frozen=True, slots=True)
class ReportProgress:
    profile: str
    remaining: int
    deadline: float


@dataclass(frozen=True, slots=True)
class UpdateProfiles:
    """Rolls each profile out, or defines it if it is new. Set points stay, and other profiles are left alone."""

    definitions: Mapping[str, InitialProfile]


Command = Apply | Rerun | Remove | WorkerHeartbeat | ReportDemand | ReportProgress | UpdateProfiles


@dataclass(frozen=True, slots=True)
class Receipt:
    """Confirms a change to one profile."""

    profile: str
    set_point: int
    timestamp: int | None = None
    """The directive's, in epoch milliseconds."""
    repeated: bool = False
    """Whether it had been applied before, so that nothing changed."""
    notes: tuple[str, ...] = ()
    """Warnings for people."""

"""What a driver sees of an application and its containers, and how it reports on them."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from autoscaler.model.protocol import (
    ContainerExit,
    ContainerRequest,
    ContainerState,
    ContainerStatus,
    ExitStatus,
    Outcome,
    Registration,
)


def _do_nothing() -> None:
    pass


@dataclass(eq=False)
class ContainerHandle:
    """One container on the cluster. A placeholder and the worker that takes its room share one.

    Reports may come twice, late or out of order: a slot only moves forward, and the first end holds.
    """

    id: int
    """Never reused in its application. It is the first request's id, and stays when the request changes."""
    request: ContainerRequest
    report: ContainerStatus
    submitted: bool = False
    """Whether the cluster should know it: `submit` has returned, it was granted, or an earlier manager began one."""
    notes: dict[str, str] = field(default_factory=dict)
    exit: ContainerExit | None = None
    stop_status: int | None = None
    """Set once we have chosen to stop it. It then ends with this status, whatever the driver reports."""
    kill_at: float = 0.0
    """When its grace ends, by the wall clock, so that a restart does not begin it anew."""
    attempted: bool = False
    start_due: bool = False
    removed: bool = False
    changed: Callable[[], None] = _do_nothing

    def note(self, **notes: str) -> None:
        """Stores what the driver must know of this slot after a crash."""
        if not notes.items() <= self.notes.items():
            self.notes.update(notes)
            self.changed()

    def waits(self, reason: str) -> None:
        """Why it is not running yet, in the cluster's own words."""
        if self.report.state is not ContainerState.RUNNING:
            self._advance(replace(self.report, waiting_for=reason))

    def granted(self, node: str, memory_mb: int, native_id: str = "") -> None:
        """It has its room, and `start_timeout` runs from now. For a placeholder: it is ready to be swapped."""
        if self.report.state is ContainerState.REQUESTED:
            self._advance(ContainerStatus(self.request.id, ContainerState.STARTING, node, memory_mb, "", native_id))

    def runs(self, node: str, memory_mb: int, native_id: str, address: str = "") -> None:
        """The worker's own command has started."""
        state = ContainerState.RUNNING
        if self.report.state < state and not self.request.placeholder:
            self._advance(ContainerStatus(self.request.id, state, node, memory_mb, "", native_id, address=address))

    def ends(self, exit: ContainerExit) -> None:
        """Its processes are gone, or its node is lost. If it ran, call `granted` or `runs` first, to name the node."""
        if self.exit is None:
            if self.stop_status is not None:
                exit = replace(exit, status=self.stop_status, out_of_memory=False)
            self.exit = exit
            self.changed()

    def vanished(self, why: str) -> None:
        self.ends(ContainerExit(ExitStatus.ABORTED, diagnostics=why))

    def _advance(self, report: ContainerStatus) -> None:
        if self.exit is None and report != self.report:
            self.report = report
            self.submitted |= report.state is not ContainerState.REQUESTED
            self.changed()


class LivenessLease(NamedTuple):
    """Kept on the cluster, to show that an application still has a manager."""

    renewed_at: float
    """Seconds since the epoch, by that manager's clock."""
    lease: float


@dataclass(eq=False)
class ApplicationRecord:
    """One application."""

    registration: Registration
    """Its latest. Ownership goes by `application_id` alone; `lease` is 0 if the workers end with their driver."""
    notes: dict[str, str] = field(default_factory=dict)
    outcome: Outcome | None = None
    """Set once it has ended."""
    handles: dict[int, ContainerHandle] = field(default_factory=dict)
    """By `ContainerHandle.id`, until they are removed."""
    changed: Callable[[], None] = _do_nothing

    @property
    def id(self) -> str:
        return self.registration.application_id

    def liveness(self) -> LivenessLease:
        return LivenessLease(time.time(), self.registration.lease)

    def note(self, **notes: str) -> None:
        """Stores what the driver must know of this application after a crash."""
        self.notes.update(notes)
        self.changed()

    def lost(self, why: str) -> None:
        """The cluster has ended the application, and its containers with it. `finish` is still called."""
        for handle in list(self.handles.values()):
            handle.ends(ContainerExit(ExitStatus.APPLICATION_ENDED, diagnostics=why))
        if self.outcome is None:
            self.outcome = Outcome.KILLED
            self.changed()

"""Gangs: room for every worker is held by placeholders before any command starts."""

from __future__ import annotations

from autoscaler.config.units import format_duration
from autoscaler.core.reconcile.lifecycle import Lifecycle
from autoscaler.core.state.effects import Journal
from autoscaler.core.state.ledger import Gang, Ledger, Staff, StopReason, WorkerState
from autoscaler.model.events import EventKind

WAITING = (Gang.QUEUED, Gang.RESERVING)
_NOT_STARTED = "was not started, since its gang timed out"


class Gangs:
    """Only one reserves at a time, so two can never each hold a part of what the other needs."""

    def __init__(self, ledger: Ledger, journal: Journal, lifecycle: Lifecycle) -> None:
        self._journal = journal
        self._lifecycle = lifecycle
        waiting = [staff for staff in ledger.profiles.values() if staff.gang in WAITING]
        waiting.sort(key=lambda staff: (staff.gang != Gang.RESERVING, staff.gang_requested_at))
        self._queue = dict.fromkeys(waiting)

    def request(self, staff: Staff) -> None:
        if staff.gang == Gang.FAILED:
            for worker in list(staff.failed.values()):
                self._lifecycle.reset(worker)
        staff.gang_requested_at = self._journal.now
        self._move(staff, Gang.QUEUED if staff.spec.gang != "none" else Gang.NONE)

    def cancel(self, staff: Staff) -> None:
        self._move(staff, Gang.NONE)

    def fail_latecomers(self, staff: Staff) -> None:
        """A shard whose index was still taken at the timeout is hired after it, and shares its gang's fate."""
        if staff.gang == Gang.FAILED:
            for worker in staff.lowest_first(WorkerState.STOPPED):
                self._lifecycle.fail(worker, f"the gang {staff.name} got too little room in gang_timeout", _NOT_STARTED)

    def regroup(self, staff: Staff) -> None:
        """One lost member is replaced singly, but a gang that has nothing left running must form again."""
        unstarted = staff.counts[WorkerState.STOPPED]
        if staff.spec.gang == "none" or staff.gang != Gang.FORMED or unstarted < 2:
            return
        if unstarted == staff.headcount and not any(each.predecessor for each in staff.workers):
            self.request(staff)

    def advance(self) -> None:
        for staff in list(self._queue):
            if staff is next(iter(self._queue)):
                if staff.gang == Gang.QUEUED:
                    self._move(staff, Gang.RESERVING)
                if _holds_everything(staff):
                    self._start(staff, Gang.FORMED, f"holds room for all {staff.set_point} workers, and starts them")
                    continue
            if staff.spec.gang == "none":
                self._start(staff, Gang.NONE, "is no longer one, and starts what it can")
            elif _deadline(staff) <= self._journal.now:
                self._time_out(staff)

    def next_deadline(self) -> float | None:
        return min(map(_deadline, self._queue)) if self._queue else None

    def _time_out(self, staff: Staff) -> None:
        held = f"{staff.counts[WorkerState.RESERVED]} of {staff.set_point} workers"
        shortfall = f"got room for only {held} within gang_timeout, {format_duration(staff.spec.gang_timeout)}"
        if staff.spec.gang == "soft":
            self._start(staff, Gang.TIMED_OUT, f"{shortfall}, and carries on as an ordinary profile")
            return
        message = f"the gang {staff.name} {shortfall}, and released it"
        for worker in staff.workers:
            if worker.hired and not worker.done:
                self._lifecycle.stop(worker, worker.container, StopReason.GANG_TIMEOUT)
                self._lifecycle.fail(worker, message, _NOT_STARTED)
        self._move(staff, Gang.FAILED)
        self._journal.announce(EventKind.FAILED, message, profile=staff.name)

    def _start(self, staff: Staff, state: Gang, predicate: str) -> None:
        for worker in staff.workers:
            if worker.state is WorkerState.RESERVED and not worker.predecessor:
                self._lifecycle.set_aside(worker)
            elif worker.container and worker.container.placeholder:
                self._lifecycle.stop(worker, worker.container, StopReason.GANG_TIMEOUT)
        self._move(staff, state)
        self._journal.announce(EventKind.GANG, f"the gang {staff.name} {predicate}", profile=staff.name)

    def _move(self, staff: Staff, state: Gang) -> None:
        staff.gang = state
        if state in WAITING:
            self._queue[staff] = None
        else:
            self._queue.pop(staff, None)
        self._lifecycle.staff_changed(staff)


def _deadline(staff: Staff) -> float:
    return staff.gang_requested_at + staff.spec.gang_timeout


def _holds_everything(staff: Staff) -> bool:
    held = staff.counts[WorkerState.RESERVED] + staff.counts[WorkerState.DONE]
    return held == staff.set_point and not any(worker.hired and worker.predecessor for worker in staff.workers)

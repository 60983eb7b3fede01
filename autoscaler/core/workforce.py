"""The core's front door: commands and facts go in with the time, and effects come out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from random import Random

from autoscaler.config.profile import Definition
from autoscaler.core.commands import (
    Apply,
    Command,
    Receipt,
    Remove,
    Report,
    ReportDemand,
    ReportProgress,
    Rerun,
    UpdateProfiles,
)
from autoscaler.core.exit_handler import ExitHandler
from autoscaler.core.policy.exits import Cause
from autoscaler.core.reconcile.launcher import Launcher
from autoscaler.core.reconcile.lifecycle import Lifecycle
from autoscaler.core.reconcile.profiles import Roster
from autoscaler.core.state.cluster import Cluster
from autoscaler.core.state.effects import Effects, Journal
from autoscaler.core.state.idempotency import ReceiptBook, Remembered, command_digest, request_key
from autoscaler.core.state.ledger import Ledger, Staff, StopReason
from autoscaler.model.errors import AutoscalerError, InvalidInput, Reason, Refused, quoted
from autoscaler.model.events import EventKind
from autoscaler.model.limits import MAX_REQUEST_ID_CHARS
from autoscaler.model.protocol import (
    ContainerExit,
    ContainerReport,
    ContainerState,
    ExitStatus,
    ManagerInfo,
    Update,
)

_UNKNOWN_EXIT = ContainerExit(ExitStatus.INVALID, diagnostics="the manager gave no status")
_VANISHED = ContainerExit(ExitStatus.ABORTED, diagnostics="the manager has no record of it")


@dataclass(slots=True)
class Saved:
    """All that outlives a restart."""

    ledger: Ledger = field(default_factory=Ledger)
    book: ReceiptBook = field(default_factory=ReceiptBook)
    last_sequence: int = 0


class Workforce:
    """Feed it any number of commands and facts, then call `settle`. One loop owns it, so it has no locks."""

    def __init__(self, random: Random, saved: Saved | None = None) -> None:
        saved = saved or Saved()
        self.ledger = saved.ledger
        self.cluster = Cluster()
        self.synced = False
        """Whether a snapshot has come. Until then the ledger may be stale, so nothing is decided."""
        self.stopping = False
        self.fault: AutoscalerError | None = None
        """Why the pool cannot go on, if it cannot."""
        self.avoided_nodes: frozenset[str] = frozenset()
        self._book = saved.book
        self._journal = Journal(saved.last_sequence)
        self.lifecycle = Lifecycle(self.ledger, self.cluster, self._journal)
        self._exits = ExitHandler(self.ledger, self.cluster, self._journal, self.lifecycle, random)
        self._launcher = Launcher(self.ledger, self.cluster, self._journal, self.lifecycle)
        self._roster = Roster(self.ledger, self.cluster, self._journal, self.lifecycle, self._book)
        self.policies = self._roster.policies
        for staff in self.ledger.all_staff():
            self._roster.expiries.set(staff, staff.expires_at)
            self.lifecycle.unplanned[staff] = None
            for worker in staff.workers:
                self.lifecycle.restore(worker)

    def configure(self, definitions: Mapping[str, Definition], now: float) -> None:
        self._journal.now = now
        self._roster.configure(definitions)

    def execute(self, command: Command, now: float, request_id: str = "") -> Sequence[Receipt]:
        """Raises, having changed nothing, if the command is refused."""
        self._journal.now = now
        if not request_id:
            return self._execute(command)
        if len(request_id) > MAX_REQUEST_ID_CHARS:
            raise InvalidInput(f"request_id: longer than the limit of {MAX_REQUEST_ID_CHARS} characters")
        key, digest = request_key(request_id), command_digest(command)
        if key not in self._book:
            self._book.remember(key, Remembered(digest, self._execute(command)))
        elif self._book[key].digest != digest:
            raise Refused(f"request id {quoted(request_id)} was used for a different request", Reason.REQUEST_ID_REUSED)
        return self._book[key].receipts

    def _execute(self, command: Command) -> Sequence[Receipt]:
        if self.fault:
            raise AutoscalerError(str(self.fault), self.fault.reason)
        if self.stopping and not isinstance(command, Report):
            raise Refused("the pool has been stopped", Reason.POOL_STOPPED)
        match command:  # The most frequent first.
            case Report():
                worker = self.ledger.worker(command.worker)
                if container := worker.reporting(command.attempt):
                    self.lifecycle.report(worker, container, command.healthy, command.busy, command.listens)
                return []
            case ReportDemand() | ReportProgress():
                return [self._roster.report(command)]
            case Apply(directives):
                return self._roster.apply(directives)
            case Rerun(profile):
                return [self._roster.rerun(profile)]
            case Remove(profile):
                return [self._roster.remove(profile)]
            case UpdateProfiles(definitions):
                return self._roster.update(definitions)

    def stop(self, now: float) -> None:
        """Stops every container and replaces none. The set points stay, for a later start."""
        self._journal.now = now
        self.stopping = True
        self.lifecycle.replacing = False
        for container_id, worker in self.ledger.owners.items():
            self.lifecycle.stop(worker, worker.holding(container_id), StopReason.POOL_STOPPED)

    def halt(self, fault: AutoscalerError, now: float) -> None:
        if not self.fault:
            self.fault = fault
            self.lifecycle.replacing = False
            self.notice(str(fault), now)

    def notice(self, message: str, now: float) -> None:
        self._journal.now = now
        self._journal.announce(EventKind.NOTICE, message)

    def registered(self, manager: ManagerInfo) -> None:
        self.cluster.manager = manager

    def observe(self, update: Update, now: float) -> None:
        self._journal.now = now
        if update.nodes or update.snapshot:
            self.cluster.update_nodes(update.nodes, complete=update.snapshot)
            self._roster.placement.observe(update)
        for report in update.containers:
            self._take_report(report)
        if update.snapshot:
            self._reconcile(update)

    def _take_report(self, report: ContainerReport) -> None:
        worker = self.ledger.owners.get(report.id)
        if report.state is not ContainerState.ENDED:
            if worker:
                self.lifecycle.progressed(worker, worker.holding(report.id), report)
            else:
                self._journal.effects.releases.append(report.id)  # A stray.
            return
        self._journal.effects.forgets.append(report.id)
        if worker:
            cause = self._exits.ended(worker, worker.holding(report.id), report, report.exit or _UNKNOWN_EXIT)
            # Before the first snapshot it is the earlier application that ended, and the pool restaffs.
            if cause is Cause.APPLICATION_ENDED and self.synced:
                self.halt(application_ended(), self._journal.now)

    def _reconcile(self, snapshot: Update) -> None:
        listed = {report.id for report in snapshot.containers}
        for container_id, worker in list(self.ledger.owners.items()):
            container = worker.holding(container_id)
            if container_id > snapshot.last_container_id:
                continue  # Its request is still on the way.
            if container_id not in listed:
                # It may have run, so it is replaced under a new attempt number, never asked for again.
                self._exits.ended(worker, container, ContainerReport(container_id, ContainerState.ENDED), _VANISHED)
            elif container.stop_reason:
                self._journal.effects.releases.append(container_id)
            elif not self.synced:
                self.lifecycle.resume(worker, container)
        self.ledger.last_container_id = max(self.ledger.last_container_id, snapshot.last_container_id)
        self.synced = True

    def settle(self, now: float) -> Effects:
        """Acts on the deadlines that have passed, plans what has changed, and hands over the effects."""
        self._journal.now = now
        deciding = self.synced and not self.stopping and not self.fault
        if deciding:
            self._decide(now)
        effects = self._journal.take()
        effects.changed_receipts, self._book.changed = self._book.changed, {}
        effects.last_container_id = self.ledger.last_container_id
        effects.avoided_nodes = self.avoided_nodes
        if deciding:
            deadlines = (
                self.lifecycle.timers.earliest(),
                self._roster.expiries.earliest(),
                self._roster.gangs.next_deadline(),
                self.policies.silences.earliest(),
                self.lifecycle.avoidance.next_expiry(now),
            )
            effects.next_deadline = min([each for each in deadlines if each is not None], default=None)
        return effects

    def _decide(self, now: float) -> None:
        for staff in self._roster.expiries.pop_due(now):
            self._roster.expire(staff)
        self._meet_deadlines(now)
        roster, unplanned = self._roster, self.lifecycle.unplanned
        roster.placement.advance()
        planned: dict[Staff, None] = {}
        while True:
            for staff in list(unplanned):
                self._plan(staff)
            planned |= unplanned
            unplanned.clear()
            # A rollout may have left a worker without a container on a node that can take none.
            roster.placement.advance()
            roster.gangs.advance()
            # An outgoing container has no timer, so one that was kept after all may be overdue.
            self._meet_deadlines(now)
            # What these change may let a rollout go on, and no later event need come to wake it.
            if not unplanned:
                break
        for staff in planned:
            self._launcher.launch_stopped(staff)
            self.policies.follow(staff)
        self.policies.announce_silences()
        unplanned.clear()
        self.avoided_nodes = self.lifecycle.avoidance.avoided(self.cluster.nodes, now)

    def _meet_deadlines(self, now: float) -> None:
        for worker in self.lifecycle.timers.pop_due(now):
            self.lifecycle.deadline_passed(worker)

    def _plan(self, staff: Staff) -> None:
        roster, spec = self._roster, staff.spec
        roster.restaff(staff)
        roster.gangs.fail_latecomers(staff)
        roster.rollouts.advance(staff)
        if staff.spec is not spec:  # It was rolled back.
            roster.settings_changed(staff, spec)
            roster.restaff(staff)
        self.lifecycle.replace_unhealthy(staff)
        roster.gangs.regroup(staff)


def application_ended() -> AutoscalerError:
    return AutoscalerError(
        "the manager has ended this pool's application, and its workers with it; start the pool again",
        Reason.APPLICATION_ENDED,
    )

"""Sizes profiles by their callers' reports. It acts only on a report, so that without any the size holds."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice, takewhile

from autoscaler.config.units import format_duration
from autoscaler.core.commands import Receipt, ReportDemand, ReportProgress
from autoscaler.core.policy.demand import Pace, RecentPeak, workers_for_demand
from autoscaler.core.reconcile.lifecycle import Lifecycle
from autoscaler.core.state.effects import Journal
from autoscaler.core.state.ledger import Container, Ledger, Staff, Worker, WorkerState
from autoscaler.core.state.timers import Timers
from autoscaler.model.errors import Reason, Refused, quoted
from autoscaler.model.events import EventKind
from autoscaler.model.limits import MAX_WORKERS

_NOT_RUNNING = tuple(state for state in WorkerState if state <= WorkerState.STARTING)
_WORKING = (WorkerState.UNKNOWN, WorkerState.IDLE, WorkerState.RUNNING, WorkerState.BUSY, WorkerState.DRAINING)
# Near a deadline, a surplus must not be kept for longer than this share of the time that is left.
_PATIENCE_WITH_A_SURPLUS = 0.1


@dataclass(slots=True)
class _Heard:
    """What a profile's reports have said. None of it is stored."""

    at: float
    news: str = ""
    silent: bool = False
    wanted: int = 0
    peak: RecentPeak | None = None
    pace: Pace | None = None


class Policies:
    def __init__(
        self, ledger: Ledger, journal: Journal, lifecycle: Lifecycle, resize: Callable[[Staff, int, str], None]
    ) -> None:
        self._ledger = ledger
        self._journal = journal
        self._lifecycle = lifecycle
        self._resize = resize
        self._heard: dict[Staff, _Heard] = {}
        self.silences: Timers[Staff] = Timers()

    def report_demand(self, staff: Staff, report: ReportDemand) -> Receipt:
        spec = staff.spec
        if not spec.tasks_per_worker:
            raise Refused(
                f"{staff.name}: does not follow demand; give the profile a tasks_per_worker", Reason.INVALID_ARGUMENT
            )
        named: dict[Worker, int] = {}
        if report.busy is None:
            busy, held = len(staff.busy), len(staff.busy) * spec.tasks_per_worker
        else:
            named = self._find(staff, report.busy, spec.tasks_per_worker)
            self._mark(staff, named)
            staying = [tasks for worker, tasks in named.items() if worker.hired]
            busy, held = len(staying), sum(staying)
        heard = self._hear(staff, f"a backlog of {report.backlog:,}, with {busy:,} busy")
        if staff.expires_at is None:
            self._dismiss_done(staff)
            wanted = workers_for_demand(report.backlog, held, busy, spec.tasks_per_worker)
            target = self._target(staff, heard, wanted, spec.idle_timeout)
            if target > staff.set_point:
                self._resize(staff, target, f", for {heard.news}")
            elif target < staff.set_point:
                spare = list(islice(self._spare(staff, named), staff.set_point - target))
                self._dismiss(staff, spare, f", for {heard.news}")
        return _receipt(staff)

    def report_progress(self, staff: Staff, report: ReportProgress) -> Receipt:
        _check_can_be_paced(staff)
        now, left = self._journal.now, max(0.0, report.deadline - self._journal.now)
        if staff.paced != bool(report.remaining):
            staff.paced = bool(report.remaining)
            self._lifecycle.staff_changed(staff)
        when = f"with {format_duration(round(left))} to go" if left else "past the deadline"
        heard = self._hear(staff, f"{report.remaining:,} tasks left, {when}")
        heard.pace = heard.pace or Pace(report.remaining, now)
        wanted = heard.pace.workers_for(report.remaining, report.deadline, now) if report.remaining else 0
        if staff.expires_at is None:
            patience = min(staff.spec.idle_timeout, left * _PATIENCE_WITH_A_SURPLUS) if report.remaining else 0
            wanted = max(1, staff.set_point) if wanted is None else wanted
            if report.remaining:
                self._dismiss_done(staff)
            target = self._target(staff, heard, wanted, patience)
            if target != staff.set_point:
                self._resize(staff, target, f", for {heard.news}")
        self.follow(staff)
        return _receipt(staff)

    def follow(self, staff: Staff) -> None:
        """Takes note of any change to a profile or its workers."""
        if not staff.has_policy:
            if self._heard.pop(staff, None):
                self.silences.set(staff, None)
            return
        heard = self._heard.get(staff) or self._heard.setdefault(staff, _Heard(self._journal.now))
        self.silences.set(staff, None if heard.silent else heard.at + staff.spec.demand_timeout)
        if heard.pace:
            heard.pace.count(sum(staff.counts[state] for state in _WORKING), self._journal.now)

    def overruled(self, staff: Staff) -> None:
        """The size that a directive gives counts as what was last wanted."""
        if heard := self._heard.get(staff):
            heard.peak = None

    def is_informed(self, staff: Staff) -> bool:
        heard = self._heard.get(staff)
        return bool(heard and heard.news and not heard.silent)

    def is_holding(self, staff: Staff) -> bool:
        return staff in self._heard and self._heard[staff].silent

    def announce_silences(self) -> None:
        for staff in self.silences.pop_due(self._journal.now):
            heard = self._heard[staff]
            # Nothing is known of a silence, so it cannot count as a time of low demand.
            heard.silent, heard.peak = True, None
            message = f"{staff.name}: {self._silence(staff)}"
            self._journal.announce(EventKind.HOLDING, message, profile=staff.name, set_point=staff.set_point)

    def describe(self, staff: Staff, now: float) -> str:
        heard = self._heard.get(staff)
        if not staff.has_policy:
            return ""
        if heard and heard.silent:
            return self._silence(staff)
        if staff.expires_at is not None:
            return f"is pinned by a directive for {format_duration(round(max(0, staff.expires_at - now)))} more"
        if not heard or not heard.news:
            return "holds its size until the first report"
        unheard = staff.spec.tasks_per_worker and heard.wanted < staff.set_point and len(staff.unheard)
        doubt = f"; {unheard:,} of its workers have not said whether they are idle" if unheard else ""
        return f"wants {heard.wanted:,} for {heard.news}{doubt}"

    def _silence(self, staff: Staff) -> str:
        timeout = format_duration(staff.spec.demand_timeout)
        return f"holds its size of {staff.set_point:,}, since no report has come for {timeout} (demand_timeout)"

    def _hear(self, staff: Staff, news: str) -> _Heard:
        now = self._journal.now
        heard = self._heard.get(staff) or self._heard.setdefault(staff, _Heard(now))
        if heard.silent:
            self._journal.announce(EventKind.FOLLOWING, f"{staff.name}: reports are coming again", profile=staff.name)
        heard.at, heard.news, heard.silent = now, news, False
        self.silences.set(staff, now + staff.spec.demand_timeout)
        return heard

    def _target(self, staff: Staff, heard: _Heard, wanted: int, patience: float) -> int:
        """More at once, but fewer only when fewer have been wanted for `patience`."""
        room = MAX_WORKERS - self._ledger.total_set_point + staff.set_point
        most = min(staff.spec.max_workers, room)
        heard.wanted = min(max(wanted, staff.spec.min_workers), most)
        heard.peak = heard.peak or RecentPeak(staff.set_point)
        peak = heard.peak.add(heard.wanted, self._journal.now, patience)
        return max(heard.wanted, min(peak, staff.set_point, most))

    def _find(self, staff: Staff, busy: Mapping[str, int | None], full: int) -> dict[Worker, int]:
        """A misspelt name is refused, since the worker that was meant would pass for idle."""
        named = {}
        for name, tasks in busy.items():
            worker = self._ledger.worker(name)
            if worker.staff is not staff:
                raise Refused(f"busy: {quoted(name)} is not a worker of {staff.name}", Reason.UNKNOWN_WORKER)
            if tasks != 0:
                named[worker] = tasks or full
        return named

    def _mark(self, staff: Staff, named: Collection[Worker]) -> None:
        others = chain(staff.busy, staff.unheard, staff.doubled, staff.lowest_first(WorkerState.DRAINING))
        for worker in [*named, *(each for each in others if each not in named)]:
            busy = worker in named
            for container in worker.containers:
                if container.busy != busy and (busy or container.busy or container.running_at is not None):
                    self._lifecycle.report(worker, container, None, busy)

    def _spare(self, staff: Staff, named: Collection[Worker]) -> Iterator[Worker]:
        """Those that can go with no loss: first the ones that do not run, then the idle."""
        since = self._journal.now - staff.spec.idle_timeout
        states = [state for state in _NOT_RUNNING if staff.counts[state]]
        single = (each for state in states for each in staff.highest_first(state) if each not in staff.doubled)
        for worker in chain(single, staff.doubled):
            # A rollout that lacks room must not keep a profile from shrinking.
            rested = worker in staff.doubled and all(
                _is_empty(each) or _rests(each, since) for each in worker.containers
            )
            if worker not in named and (rested or all(map(_is_empty, worker.containers))):
                yield worker
        long_idle = takewhile(lambda each: each.container and _rests(each.container, since), staff.idle)
        # One that listens finishes whatever it has just taken, so it need not prove that it stays idle.
        yield from sorted(chain(long_idle, staff.idle_listeners), key=lambda each: -each.index)

    def _dismiss_done(self, staff: Staff) -> None:
        """Left in place, they would count as staff while work waits."""
        if staff.counts[WorkerState.DONE]:
            self._dismiss(staff, list(staff.highest_first(WorkerState.DONE)), ", since workers are done")

    def _dismiss(self, staff: Staff, workers: list[Worker], why: str) -> None:
        if workers:
            self._resize(staff, staff.set_point - len(workers), why)
        for worker in workers:
            self._lifecycle.dismiss(worker)


def _is_empty(container: Container) -> bool:
    """Whether its process has not started, or is being stopped anyway."""
    unstarted = container.running_at is None and container.busy is None and not container.may_be_busy
    return unstarted or bool(container.stop_reason)


def _rests(container: Container, since: float) -> bool:
    return container.busy is False and container.idle_since <= since


def _check_can_be_paced(staff: Staff) -> None:
    if staff.spec.tasks_per_worker:
        obstacle = "follows demand, since it has a tasks_per_worker"
    elif staff.spec.has_fixed_count:
        obstacle = "is indexed, per-node or a gang"
    elif staff.spec.max_workers == MAX_WORKERS:
        obstacle = "has no max_workers to bound what a close deadline costs"
    else:
        return
    raise Refused(f"{staff.name}: cannot be staffed for a deadline: it {obstacle}", Reason.INVALID_ARGUMENT)


def _receipt(staff: Staff) -> Receipt:
    pinned = ("a directive pins its size until the ttl runs out",) if staff.expires_at is not None else ()
    return Receipt(staff.name, staff.set_point, notes=pinned)

"""Reports one profile's backlog and busy workers to the core, as a client program would."""

from __future__ import annotations

import math
from collections.abc import Callable

from autoscaler.core.commands import ReportDemand, WorkerHeartbeat
from autoscaler.core.policy.demand import workers_for_demand
from autoscaler.core.state.ledger import ProfileState
from autoscaler.core.workforce import Workforce
from autoscaler.managers.simulated.clock import VirtualClock
from autoscaler.replay.workers import WorkerGroup


class LoadReporter:
    """Has the same effect as reporting continuously, but skips the reports that cannot change anything."""

    def __init__(self, profile: ProfileState, core: Workforce, clock: VirtualClock, wake: Callable[[], None]) -> None:
        self._profile = profile
        self._core = core
        self._clock = clock
        self._wake = wake
        self._wanted = profile.set_point
        self._report_due = True

    def report(self, group: WorkerGroup) -> bool:
        """Sends the group's busy flags and backlog. Returns whether the core may have workers to start or stop."""
        if not (self._profile.spec.tasks_per_worker or self._profile.spec.learn_memory):
            group.activity_changed.clear()  # Nothing in the core depends on who is busy.
        set_point, turned_idle = self._profile.set_point, False
        for container in group.activity_changed:
            if (busy := group.is_busy(container)) != container.reported_busy:
                container.reported_busy = busy
                turned_idle |= not busy
                self._core.execute(WorkerHeartbeat(container.worker, busy=busy), self._clock.now)
        group.activity_changed.clear()
        if tasks_per_worker := self._profile.spec.tasks_per_worker:
            self._report_demand(group.outstanding, tasks_per_worker, turned_idle)
        return self._profile.set_point != set_point or (turned_idle and self._profile.spec.learn_memory)

    def _report_demand(self, tasks: int, tasks_per_worker: int, turned_idle: bool) -> None:
        profile, spec, now = self._profile, self._profile.spec, self._clock.now
        busy_workers = len(profile.busy)
        wanted = workers_for_demand(tasks, 0, busy_workers, tasks_per_worker)
        wanted = min(max(wanted, spec.min_workers), spec.max_workers)
        if wanted != self._wanted or self._report_due or profile.set_point < wanted:
            # The core assumes that a busy worker is full, so the backlog is the tasks that would not fit on the busy
            # workers.
            self._core.execute(ReportDemand(profile.name, max(tasks - busy_workers * tasks_per_worker, 0)), now)
        if profile.set_point > wanted and (turned_idle or wanted < self._wanted):
            due_at = now + spec.idle_timeout
            if due_at - spec.idle_timeout < now:  # Float rounding would fire the timer just before the timeout.
                due_at = math.nextafter(due_at, math.inf)
            self._clock.call_at(due_at, self._check_scale_down)
        self._wanted, self._report_due = wanted, False

    def _check_scale_down(self) -> None:
        """Forces a report if the pool could shrink.

        The pool shrinks only when it receives a report, and only by workers that are past `idle_timeout` or not
        running.
        """
        profile = self._profile
        longest_idle = next((worker.container for worker in profile.idle), None)
        timed_out = longest_idle and longest_idle.idle_since <= self._clock.now - profile.spec.idle_timeout
        if timed_out or len(profile.busy) + len(profile.idle) < profile.set_point:
            self.force_report()

    def force_report(self) -> None:
        """Schedules a demand report, even if the number of workers wanted has not changed."""
        self._report_due = True
        self._wake()

"""Tells the core of one profile's backlog, and of who is busy."""

from __future__ import annotations

import math
from collections.abc import Callable

from autoscaler.core.commands import Report, ReportDemand
from autoscaler.core.demand import workers_for_demand
from autoscaler.core.ledger import Staff
from autoscaler.core.workforce import Workforce
from autoscaler.simulation.clock import VirtualClock
from autoscaler.simulation.replay.crew import Crew


class Caller:
    """Has the effect of reporting without pause, but sends only the reports that can change something."""

    def __init__(self, staff: Staff, core: Workforce, clock: VirtualClock, wake: Callable[[], None]) -> None:
        self._staff = staff
        self._core = core
        self._clock = clock
        self._wake = wake
        self._wanted = staff.set_point
        self._due = True
        self._last_reminder = -1.0

    def report(self, crew: Crew) -> bool:
        """Whether there was anything to say."""
        staff, spec, now = self._staff, self._staff.spec, self._clock.now
        told = turned_idle = False
        for box in crew.touched:
            if (busy := bool(box.jobs)) != box.reported_busy:
                box.reported_busy, told = busy, True
                turned_idle |= not busy
                self._core.execute(Report(box.request.worker, busy=busy), now)
        crew.touched.clear()
        if not spec.tasks_per_worker:
            return told

        busy_workers = len(staff.busy)
        wanted = workers_for_demand(crew.outstanding, 0, busy_workers, spec.tasks_per_worker)
        wanted = min(max(wanted, spec.min_workers), spec.max_workers)
        if wanted == self._wanted and not (self._due or turned_idle or staff.set_point < wanted):
            return told
        # The core takes a busy worker for a full one, so the backlog is what would not fit on those.
        backlog = max(crew.outstanding - busy_workers * spec.tasks_per_worker, 0)
        self._core.execute(ReportDemand(staff.name, backlog, None), now)
        if staff.set_point > wanted and (turned_idle or wanted < self._wanted) and now > self._last_reminder:
            self._last_reminder = now
            due_at = now + spec.idle_timeout
            if due_at - spec.idle_timeout < now:  # It was rounded down.
                due_at = math.nextafter(due_at, math.inf)
            self._clock.call_at(due_at, self._remind)
        self._wanted, self._due = wanted, False
        return True

    def _remind(self) -> None:
        """The pool shrinks only as it takes a report."""
        self._due = True
        self._wake()

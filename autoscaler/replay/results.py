"""Adds up what a replay costs."""

from __future__ import annotations

import math
from dataclasses import dataclass

from autoscaler.replay.omissions import Omission, Omissions
from autoscaler.replay.trace.trace import Task

_MB_SECONDS_PER_GIB_HOUR = 1024 * 3600
_PERCENTILES = {"p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}


@dataclass(frozen=True, slots=True)
class ReplayResult:
    """The timing and the cost of one replay."""

    finished: int
    unfinished: list[Omission]
    makespan_seconds: float
    wait_seconds: dict[str, float | None]
    """Percentiles, by nearest rank, of the time from a task's submission to its first start."""
    worker_hours: float
    peak_workers: int
    workers_started: int
    reserved_gib_hours: float
    wasted_gib_hours: float
    ooms: int


class ReplayMetrics:
    """Accumulates a `ReplayResult`.

    Costs count only up to the last task that finished or ran out of memory, so time spent stuck adds nothing.
    """

    def __init__(self) -> None:
        self._unfinished = Omissions()
        self.waits: list[float] = []
        self.finished = self.given_up = self.ooms = self.workers_started = 0
        self._workers = self._peak_workers = self._reserved_mb = 0
        self._accumulated_to = self._worker_seconds = self._reserved_mb_seconds = self._used_mb_seconds = 0.0
        self._totals_at_last_end = (0.0, 0.0, 0.0)
        """The time, worker-seconds and reserved MiB-seconds when a task last ended."""

    @property
    def last_end(self) -> float:
        return self._totals_at_last_end[0]

    def containers_changed(self, change: int, change_mb: int, now: float) -> None:
        self._accumulate(now)
        self._workers += change
        self._reserved_mb += change_mb
        self._peak_workers = max(self._peak_workers, self._workers)

    def task_finished(self, task: Task, now: float) -> None:
        self.finished += 1
        self._used_mb_seconds += task.peak_mb * task.duration
        self._record_task_end(now)

    def give_up(self, reason: str, task: Task) -> None:
        self.given_up += 1
        self._unfinished.add(reason, task.line)

    def ran_out_of_memory(self, now: float) -> None:
        self.ooms += 1
        self._record_task_end(now)

    def _accumulate(self, now: float) -> None:
        elapsed, self._accumulated_to = now - self._accumulated_to, now
        self._worker_seconds += self._workers * elapsed
        self._reserved_mb_seconds += self._reserved_mb * elapsed

    def _record_task_end(self, now: float) -> None:
        self._accumulate(now)
        self._totals_at_last_end = (now, self._worker_seconds, self._reserved_mb_seconds)

    def result(self) -> ReplayResult:
        end, worker_seconds, reserved = self._totals_at_last_end
        waits = sorted(self.waits)
        return ReplayResult(
            finished=self.finished,
            unfinished=list(self._unfinished.values()),
            makespan_seconds=round(end, 6),
            wait_seconds={
                name: round(waits[math.ceil(len(waits) * percent / 100) - 1], 6) if waits else None
                for name, percent in _PERCENTILES.items()
            },
            worker_hours=worker_seconds / 3600,
            peak_workers=self._peak_workers,
            workers_started=self.workers_started,
            reserved_gib_hours=reserved / _MB_SECONDS_PER_GIB_HOUR,
            wasted_gib_hours=max(reserved - self._used_mb_seconds, 0) / _MB_SECONDS_PER_GIB_HOUR,
            ooms=self.ooms,
        )

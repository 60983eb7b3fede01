"""The tasks that a worker was running when it died: held back until the pool says why, then dealt with."""

from __future__ import annotations

import math
import pickle
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from dask.typing import Key
from distributed.scheduler import KilledWorker, Scheduler, TaskState, WorkerState

from autoscaler.core.policy.exits import Cause
from autoscaler.integrations.dask.errors import TaskOutOfMemory
from autoscaler.integrations.dask.protocol import MEMORY
from autoscaler.model.events import Event

_HELD = "autoscaler-held"
"""A resource that no worker has."""
_EXTERNAL_CAUSES = (Cause.PREEMPTED, Cause.LOST, Cause.STOPPED, Cause.APPLICATION_ENDED)


@dataclass(frozen=True)
class LostTasks:
    scheduler: Scheduler
    worker: WorkerState
    tasks: Collection[TaskState]
    ran_alone: bool
    """Whether one task ran, alone."""

    @classmethod
    def hold(cls, scheduler: Scheduler, worker: WorkerState, running: Collection[Key]) -> LostTasks:
        """Call it before Dask removes the worker. If none was running, fetching any task's inputs may be the cause."""
        ran = [task for task in worker.processing if task.key in running]
        tasks = ran or list(worker.processing)
        for task in tasks:
            if task.loose_restrictions:  # Dask would ignore the hold too, and the size after it.
                task.loose_restrictions = False
                task.worker_restrictions = task.host_restrictions = task.resource_restrictions = None
            _require(task, _HELD, math.inf)
        return cls(scheduler, worker.clean(), tasks, ran_alone=len(ran) == len(running) == 1)

    def resolve(self, exit: Event | None, *, can_grow: bool = False) -> None:
        """Without an exit, it counts as a crash."""
        stimulus = f"autoscaler-exit-{self.worker.name}"
        for task in self.tasks:
            _require(task, _HELD, 0)
        for task in self.tasks:
            if self.scheduler.tasks.get(task.key) is not task:
                continue
            error = self._apply_exit(task, exit, can_grow)
            if error and task.state == "no-worker":
                recommendations = self.scheduler.transition(
                    task.key,
                    "erred",
                    stimulus,
                    cause=task.key,
                    exception=pickle.dumps(error),
                    exception_text=str(error),
                )
                self.scheduler.transitions(recommendations, stimulus)
            else:
                _reschedule(self.scheduler, task, stimulus)

    def _apply_exit(self, task: TaskState, exit: Event | None, can_grow: bool) -> KilledWorker | None:
        allowed = self.scheduler.allowed_failures
        if exit and exit.cause in _EXTERNAL_CAUSES:
            return None
        if not (exit and exit.cause == Cause.OUT_OF_MEMORY and exit.memory_mb):
            task.suspicious += 1
            return KilledWorker(task.key, self.worker, allowed) if task.suspicious > allowed else None
        if can_grow:
            _require(task, MEMORY, exit.memory_mb + 1)
            return None
        # A whole worker's worth keeps it apart from the other suspects.
        _require(task, MEMORY, exit.memory_mb)
        task.suspicious += 1
        if self.ran_alone or task.suspicious > allowed:
            return TaskOutOfMemory(task.key, self.worker, allowed, exit.memory_mb)
        return None


def waiting_for_memory(scheduler: Scheduler) -> dict[TaskState, float]:
    """The tasks that no worker can take, of those that need a size, and that size."""
    return {task: need for task in scheduler.unrunnable if (need := _need(task))}


def lower_memory_needs(scheduler: Scheduler, needs: Mapping[TaskState, float], largest_mb: int) -> None:
    """Lets tasks whose enlarged worker has been scaled away run on the largest that is left, and enlarge that."""
    for task, need in needs.items():
        # One whose need has changed since has just enlarged a worker.
        if largest_mb < need == _need(task):
            _require(task, MEMORY, largest_mb)
            _reschedule(scheduler, task, "autoscaler-smaller-workers")


def _need(task: TaskState) -> float:
    return (task.resource_restrictions or {}).get(MEMORY, 0)


def _require(task: TaskState, resource: str, amount: float) -> None:
    # A new table, since the tasks of one layer may share theirs.
    needs = {**(task.resource_restrictions or {}), resource: amount}
    if not amount:
        del needs[resource]
    task.resource_restrictions = needs or None


def _reschedule(scheduler: Scheduler, task: TaskState, stimulus: str) -> None:
    if task.state == "no-worker":
        scheduler.transitions({task.key: "processing"}, stimulus)

"""One profile's task queue in a replay, and the containers that run its tasks."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from autoscaler.config.units import format_size
from autoscaler.managers.simulated.clock import VirtualClock, VirtualTimer
from autoscaler.model.protocol import ContainerRequest
from autoscaler.replay.results import ReplayMetrics
from autoscaler.replay.trace.trace import Task

BYTES_PER_MB = 2**20
MAX_OOMS = 100
MAX_OOMS_AT_CAP = 3


@dataclass(slots=True, eq=False)
class Job:
    """A submitted task, with its count of OOM kills."""

    task: Task
    peak_bytes: int
    started: bool = False
    ooms: int = 0
    ooms_at_cap: int = 0


@dataclass(slots=True, eq=False)
class ReplayContainer:
    """A container, from its request to its end."""

    request: ContainerRequest
    worker: str
    memory_mb: int
    node: str | None = None
    """None until the request is granted."""
    startup: VirtualTimer | None = None
    jobs: dict[Job, VirtualTimer] = field(default_factory=dict)
    used_bytes: int = 0
    peak_bytes: int = 0
    reported_busy: bool | None = None

    @property
    def is_overfull(self) -> bool:
        return self.used_bytes > self.memory_mb * BYTES_PER_MB


class WorkerGroup:
    """Runs one profile's tasks on its containers, `slots` at a time on each.

    It calls `on_change` when the load may have changed, `on_full` with a container that has outgrown its size and may
    be given more, and `on_oom` with one that has run out of memory.
    """

    def __init__(
        self,
        slots: int,
        clock: VirtualClock,
        metrics: ReplayMetrics,
        on_change: Callable[[], None],
        on_full: Callable[[ReplayContainer], None],
        on_oom: Callable[[ReplayContainer], None],
    ) -> None:
        self._slots = slots
        self._clock = clock
        self._metrics = metrics
        self._on_change = on_change
        self._on_full = on_full
        self._on_oom = on_oom
        self.queue: deque[Job] = deque()
        self.retries: dict[str, list[Job]] = {}
        """By worker name, the jobs that wait for that worker's enlarged container."""
        self.outstanding = 0
        """The number of jobs that are waiting or running."""
        self.running = 0
        self.activity_changed: dict[ReplayContainer, None] = {}
        """The containers that may have turned busy or idle since the last report, as an ordered set."""
        self._with_free_slot: OrderedDict[ReplayContainer, None] = OrderedDict()

    def submit(self, task: Task) -> None:
        self.queue.append(Job(task, round(task.peak_mb * BYTES_PER_MB)))
        self.outstanding += 1
        self._on_change()

    def container_requested(self, container: ReplayContainer) -> None:
        """Has a replacement container reported as busy at once, if jobs are waiting for it."""
        if container.worker in self.retries:
            self.activity_changed[container] = None
            self._on_change()

    def is_busy(self, container: ReplayContainer) -> bool:
        return bool(container.jobs) or container.worker in self.retries

    def container_started(self, container: ReplayContainer) -> None:
        self._with_free_slot[container] = self.activity_changed[container] = None
        for job in self.retries.pop(container.worker, ()):
            self._start(job, container)
        self._on_change()

    def dispatch(self) -> None:
        """Starts queued jobs, oldest first, each on the container that has had a free slot the longest."""
        while self.queue and self._with_free_slot:
            self._start(self.queue.popleft(), next(iter(self._with_free_slot)))

    def _start(self, job: Job, container: ReplayContainer) -> None:
        if not job.started:
            job.started = True
            self._metrics.waits.append(self._clock.now - job.task.submit)
        container.jobs[job] = self._clock.call_later(job.task.duration, partial(self._end, job, container))
        container.used_bytes += job.peak_bytes
        if container.is_overfull:
            self._on_full(container)
        self.running += 1
        self.activity_changed[container] = None
        if len(container.jobs) == self._slots:
            del self._with_free_slot[container]

    def _end(self, job: Job, container: ReplayContainer) -> None:
        # A trace does not say when a task's memory peaked. Assume at its end, where an OOM costs the most.
        if container.is_overfull:
            self._on_full(container)  # Its node may have gained room since the task started.
        if container.is_overfull:
            container.peak_bytes = container.memory_mb * BYTES_PER_MB
            self._metrics.ran_out_of_memory(self._clock.now)
            self._on_oom(container)
            return
        container.peak_bytes = max(container.peak_bytes, container.used_bytes)
        del container.jobs[job]
        container.used_bytes -= job.peak_bytes
        self.running -= 1
        self.outstanding -= 1
        self._with_free_slot[container] = self.activity_changed[container] = None
        self._metrics.task_finished(job.task, self._clock.now)
        self._on_change()

    def container_ended(self, container: ReplayContainer) -> list[Job]:
        """Removes a container, and returns the jobs that it was running."""
        self._with_free_slot.pop(container, None)
        self.activity_changed.pop(container, None)
        for timer in container.jobs.values():
            timer.cancel()
        self.running -= len(container.jobs)
        self._on_change()
        return list(container.jobs)

    def requeue(self, jobs: list[Job]) -> None:
        """Puts jobs back at the front of the queue."""
        self.queue.extendleft(reversed(jobs))
        self._on_change()

    def retry(self, jobs: list[Job], container: ReplayContainer, cap_mb: int) -> None:
        """Handles the jobs of a container that ran out of memory.

        Each is given up, held for the worker's enlarged container, or, at the memory cap, queued for any worker.
        """
        at_cap, again = container.memory_mb >= cap_mb, []
        for job in jobs:
            job.ooms += 1
            job.ooms_at_cap += at_cap
            if reason := _reason_to_give_up(job, cap_mb):
                self.outstanding -= 1
                self._metrics.give_up(f"of {container.request.launch.profile} {reason}", job.task)
            else:
                again.append(job)
        if at_cap:
            self.requeue(again)
        elif again:
            self.retries[container.worker] = again

    def abandon(self, reason: str) -> None:
        """Gives up every job that is still waiting."""
        jobs = [*self.queue, *(job for jobs in self.retries.values() for job in jobs)]
        for task in sorted(job.task for job in jobs):
            self._metrics.give_up(reason, task)


def _reason_to_give_up(job: Job, cap_mb: int) -> str:
    """Returns why a job should not be retried after an OOM, or an empty string if it should be."""
    if job.ooms_at_cap and job.peak_bytes > cap_mb * BYTES_PER_MB:
        return f"needed more than the cap, {format_size(cap_mb)}"
    if job.ooms_at_cap >= MAX_OOMS_AT_CAP:
        return f"ran out of memory beside other tasks {MAX_OOMS_AT_CAP} times at the cap, {format_size(cap_mb)}"
    if job.ooms >= MAX_OOMS:
        return f"ran out of memory {MAX_OOMS} times"
    return ""

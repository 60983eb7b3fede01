"""One profile's queue of tasks, and the containers that work it off."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from autoscaler.config.units import format_size
from autoscaler.managers.simulated.clock import VirtualClock, VirtualTimer
from autoscaler.model.protocol import ContainerRequest
from autoscaler.replay.results import Tally
from autoscaler.replay.trace.trace import Task

BYTES_PER_MB = 2**20
MAX_OOMS = 100
MAX_OOMS_AT_CAP = 3


@dataclass(slots=True, eq=False)
class Job:
    """A task that has been submitted."""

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
    node: str | None = None
    """None until it is granted."""
    startup: VirtualTimer | None = None
    jobs: dict[Job, VirtualTimer] = field(default_factory=dict)
    used_bytes: int = 0
    peak_bytes: int = 0
    reported_busy: bool | None = None


class WorkerGroup:
    def __init__(
        self,
        slots: int,
        clock: VirtualClock,
        tally: Tally,
        changed: Callable[[], None],
        killed: Callable[[ReplayContainer], None],
    ) -> None:
        self._slots = slots
        self._clock = clock
        self._tally = tally
        self._changed = changed
        self._killed = killed
        self.queue: deque[Job] = deque()
        self.retries: dict[str, list[Job]] = {}
        """By worker, the jobs that wait for its enlarged container."""
        self.outstanding = 0
        """Jobs that wait or run."""
        self.running = 0
        self.touched: dict[ReplayContainer, None] = {}
        """Those that may have turned busy or idle."""
        self._with_room: OrderedDict[ReplayContainer, None] = OrderedDict()

    def submit(self, task: Task) -> None:
        self.queue.append(Job(task, round(task.peak_mb * BYTES_PER_MB)))
        self.outstanding += 1
        self._changed()

    def expect(self, box: ReplayContainer) -> None:
        if box.worker in self.retries:
            self.touched[box] = None
            self._changed()

    def is_busy(self, box: ReplayContainer) -> bool:
        return bool(box.jobs) or box.worker in self.retries

    def join(self, box: ReplayContainer) -> None:
        self._with_room[box] = self.touched[box] = None
        for job in self.retries.pop(box.worker, ()):
            self._start(job, box)
        self._changed()

    def dispatch(self) -> None:
        """The oldest job goes to the container that has had room the longest."""
        while self.queue and self._with_room:
            self._start(self.queue.popleft(), next(iter(self._with_room)))

    def _start(self, job: Job, box: ReplayContainer) -> None:
        if not job.started:
            job.started = True
            self._tally.waits.append(self._clock.now - job.task.submit)
        box.jobs[job] = self._clock.call_later(job.task.duration, partial(self._end, job, box))
        box.used_bytes += job.peak_bytes
        self.running += 1
        self.touched[box] = None
        if len(box.jobs) == self._slots:
            del self._with_room[box]

    def _end(self, job: Job, box: ReplayContainer) -> None:
        # A trace does not say when the peak came. At the end, running out of memory costs the most.
        if box.used_bytes > box.request.memory_mb * BYTES_PER_MB:
            box.peak_bytes = box.request.memory_mb * BYTES_PER_MB
            self._tally.ran_out_of_memory(self._clock.now)
            self._killed(box)
            return
        box.peak_bytes = max(box.peak_bytes, box.used_bytes)
        del box.jobs[job]
        box.used_bytes -= job.peak_bytes
        self.running -= 1
        self.outstanding -= 1
        self._with_room[box] = self.touched[box] = None
        self._tally.task_finished(job.task, self._clock.now)
        self._changed()

    def leave(self, box: ReplayContainer) -> list[Job]:
        """Gives the jobs that were cut short."""
        self._with_room.pop(box, None)
        self.touched.pop(box, None)
        for timer in box.jobs.values():
            timer.cancel()
        self.running -= len(box.jobs)
        self._changed()
        return list(box.jobs)

    def requeue(self, jobs: list[Job]) -> None:
        self.queue.extendleft(reversed(jobs))
        self._changed()

    def retry(self, jobs: list[Job], box: ReplayContainer, cap_mb: int) -> None:
        """Decides what becomes of the jobs of a container that ran out of memory."""
        at_cap, again = box.request.memory_mb >= cap_mb, []
        for job in jobs:
            job.ooms += 1
            job.ooms_at_cap += at_cap
            if reason := _hopeless(job, cap_mb):
                self.outstanding -= 1
                self._tally.give_up(f"of {box.request.launch.profile} {reason}", job.task)
            else:
                again.append(job)
        if at_cap:
            self.requeue(again)
        elif again:
            self.retries[box.worker] = again

    def abandon(self, reason: str) -> None:
        jobs = [*self.queue, *(job for jobs in self.retries.values() for job in jobs)]
        for task in sorted(job.task for job in jobs):
            self._tally.give_up(reason, task)


def _hopeless(job: Job, cap_mb: int) -> str:
    if job.ooms_at_cap and job.peak_bytes > cap_mb * BYTES_PER_MB:
        return f"needed more than the cap, {format_size(cap_mb)}"
    if job.ooms_at_cap >= MAX_OOMS_AT_CAP:
        return f"ran out of memory beside other tasks {MAX_OOMS_AT_CAP} times at the cap, {format_size(cap_mb)}"
    if job.ooms >= MAX_OOMS:
        return f"ran out of memory {MAX_OOMS} times"
    return ""

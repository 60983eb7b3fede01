"""Replays a trace against one setup. This is the core's manager, and its loop."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from random import Random

from autoscaler.core.state.ledger import ProfileState
from autoscaler.core.workforce import Workforce
from autoscaler.managers.simulated.clock import VirtualClock, VirtualTimer
from autoscaler.model.errors import quoted
from autoscaler.model.events import Event
from autoscaler.model.protocol import (
    Capability,
    ContainerExit,
    ContainerState,
    ContainerStatus,
    ExitStatus,
    ManagerInfo,
    WatchBatch,
)
from autoscaler.replay.allocator import Room
from autoscaler.replay.reporter import Caller
from autoscaler.replay.results import ReplayResult, Tally
from autoscaler.replay.setups import Setup
from autoscaler.replay.trace.trace import Trace
from autoscaler.replay.workers import BYTES_PER_MB, Job, ReplayContainer, WorkerGroup

_MANAGER = ManagerInfo("simulated", capabilities=frozenset({Capability.PEAK_MEMORY}))
_PATIENCE = 3600.0
"""Beyond every timeout, how long the last tasks may wait with none running before they count as stuck."""
_TASKS_PER_PROGRESS_CALL = 500


def replay(
    trace: Trace,
    setup: Setup,
    *,
    on_event: Callable[[Event], object] | None = None,
    on_progress: Callable[[int], object] | None = None,
) -> ReplayResult:
    """`on_event` gets the core's events, timed from the first submission; `on_progress`, how many tasks are over."""
    return _Replay(trace, setup, on_event).run(on_progress)


class _Replay:
    def __init__(self, trace: Trace, setup: Setup, on_event: Callable[[Event], object] | None) -> None:
        self._tasks = trace.tasks
        self._setup = setup
        self._on_event = on_event
        self._clock = VirtualClock()
        self._tally = Tally()
        self._room = Room(setup.nodes)
        self._boxes: dict[int, ReplayContainer] = {}
        self._submitted = 0
        self._changed = dict.fromkeys(setup.profiles)
        self._unsettled = True
        self._deadline: float | None = None
        self._alarm: VirtualTimer | None = None

        self._core = core = Workforce(Random(0))
        core.registered(_MANAGER)
        core.observe(WatchBatch(nodes=setup.nodes, snapshot=True), 0)
        core.configure({name: each.definition for name, each in setup.profiles.items()}, 0)
        self._crews: dict[str, WorkerGroup] = {}
        self._callers: dict[str, Caller] = {}
        for name, workplace in setup.profiles.items():
            changed = partial(self._changed.setdefault, name, None)
            self._crews[name] = WorkerGroup(workplace.slots, self._clock, self._tally, changed, self._kill)
            self._callers[name] = Caller(core.ledger.profile(name), core, self._clock, changed)

    def run(self, on_progress: Callable[[int], object] | None) -> ReplayResult:
        clock, tally, total = self._clock, self._tally, len(self._tasks)
        patience = _PATIENCE + max(
            each.startup + each.definition.spec.idle_timeout + (each.definition.spec.allocation_timeout or 0)
            for each in self._setup.profiles.values()
        )
        clock.call_at(0, self._submit)
        shown = 0
        while clock.advance():
            self._step()
            if on_progress and tally.finished >= shown + _TASKS_PER_PROGRESS_CALL:
                on_progress(shown := tally.finished)
            if self._submitted < total:
                continue
            if tally.finished + tally.given_up == total:
                break
            last_work = max(self._tasks[-1].submit, tally.last_end)
            if clock.now - last_work > patience and not any(crew.running for crew in self._crews.values()):
                break
        for name, crew in self._crews.items():
            crew.abandon(f"of {name} {_why_stuck(self._core.ledger.profile(name))}")
        self._core.stop(clock.now)
        self._unsettled = True
        self._changed.clear()
        self._step()
        if on_progress:
            on_progress(total)
        return tally.outcome()

    def _submit(self) -> None:
        tasks, routes = self._tasks, self._setup.routes
        while self._submitted < len(tasks):
            task = tasks[self._submitted]
            if task.submit > self._clock.now:
                self._clock.call_at(task.submit, self._submit)
                return
            self._submitted += 1
            if task.kind in routes:
                self._crews[routes[task.kind]].submit(task)
            else:
                reason = f"of {quoted(task.kind)} had no profile; add one, or give --default-profile"
                self._tally.give_up(reason, task)

    def _step(self) -> None:
        while self._changed or self._unsettled:
            if not self._core.stopping:
                for name in self._changed:
                    crew = self._crews[name]
                    crew.dispatch()
                    self._unsettled |= self._callers[name].report(crew)
            self._changed.clear()
            if self._unsettled:
                self._settle()

    def _settle(self) -> None:
        effects = self._core.step(self._clock.now)
        self._unsettled = False
        if self._on_event:
            for event in effects.events:
                self._on_event(event)
        if effects.next_deadline != self._deadline:
            self._set_alarm(effects.next_deadline)
        for request in effects.requests:
            box = self._boxes[request.id] = ReplayContainer(request, request.worker)
            self._crew(box).expect(box)
            self._room.ask(request)
        for container_id in effects.releases:
            if container_id in self._boxes:
                box = self._boxes[container_id]
                self._crew(box).requeue(self._end(box, ExitStatus.KILLED_BY_CONTROLLER))
        for worker in effects.changed_workers:
            crew = self._crews[worker.profile.name]
            if crew.retries and (worker.failure or not worker.hired):
                crew.requeue(crew.retries.pop(worker.name, []))
        if effects.requests or effects.forgets:
            for request, node in self._room.grants():
                self._grant(self._boxes[request.id], node)

    def _set_alarm(self, deadline: float | None) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._deadline = deadline
        self._alarm = None if deadline is None else self._clock.call_at(deadline, self._ring)

    def _ring(self) -> None:
        self._deadline, self._unsettled = None, True

    def _crew(self, box: ReplayContainer) -> WorkerGroup:
        return self._crews[box.request.launch.profile]

    def _grant(self, box: ReplayContainer, node: str) -> None:
        box.node = node
        self._tally.containers_changed(1, box.request.memory_mb, self._clock.now)
        if startup := self._setup.profiles[box.request.launch.profile].startup:
            self._observe(box, ContainerState.STARTING)
            box.startup = self._clock.call_later(startup, partial(self._start, box))
        else:
            self._start(box)

    def _start(self, box: ReplayContainer) -> None:
        self._tally.workers_started += 1
        self._observe(box, ContainerState.RUNNING)
        self._crew(box).join(box)

    def _kill(self, box: ReplayContainer) -> None:
        cap_mb = self._core.cluster.cap_mb(self._setup.profiles[box.request.launch.profile].definition.spec)
        self._crew(box).retry(self._end(box, ExitStatus.EXCEEDED_PHYSICAL_MEMORY), box, cap_mb)
        self._settle()  # Before the next report, to which a worker with no container would look spare.
        self._callers[box.request.launch.profile].remind()

    def _end(self, box: ReplayContainer, status: ExitStatus) -> list[Job]:
        del self._boxes[box.request.id]
        self._room.give_back(box.request, box.node)
        if box.node is not None:
            self._tally.containers_changed(-1, box.request.memory_mb, self._clock.now)
        if box.startup:
            box.startup.cancel()
        self._observe(
            box, ContainerState.ENDED, ContainerExit(status, peak_mb=math.ceil(box.peak_bytes / BYTES_PER_MB))
        )
        return self._crew(box).leave(box)

    def _observe(self, box: ReplayContainer, state: ContainerState, exit: ContainerExit | None = None) -> None:
        report = ContainerStatus(box.request.id, state, box.node or "", exit=exit)
        self._core.observe(WatchBatch([report]), self._clock.now)
        # A setup has no health checks, and starts within `start_timeout`, so a start leaves nothing to decide.
        self._unsettled |= state is ContainerState.ENDED


def _why_stuck(profile: ProfileState) -> str:
    if profile.failed:
        return "were left when its workers had failed for good"
    if not profile.set_point:
        return "had no worker; give the profile workers, or tasks_per_worker and a max_workers above 0"
    return "had no worker, since the nodes had no room for one"

"""What the workers do: run, finish, crash, hang, run out of memory, and report on themselves."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from autoscaler.core.commands import Report
from autoscaler.core.resources import ContainerExit, ContainerRequest, ExitStatus
from autoscaler.simulation.behaviour import Behaviour
from autoscaler.simulation.cluster import SimulatedContainer, Witness
from autoscaler.simulation.scenario import Scenario
from autoscaler.simulation.truth import Truth
from autoscaler.simulation.world import Fault, World

_CRASHED, _ON_BAD_NODE = 1, 2


class Workload(Witness):
    """Stands between the cluster and the truth, since it acts when a process starts."""

    send_report: Callable[[Report, Callable[[], None]], None]

    def __init__(self, world: World, scenario: Scenario, truth: Truth) -> None:
        self._world = world
        self._truth = truth
        self._needs_mb: dict[str, int] = {}
        self._bad_node = scenario.nodes[0].id if world.tempts(Fault.BAD_NODE, 0.4) else ""
        self._finishing = world.random.choice((0, 0.2, 0.7))
        self._chatty = world.random.choice((0, 0.5))

    def behave(self, request: ContainerRequest, node: str) -> Behaviour:
        world, random = self._world, self._world.random
        if world.healed:
            return Behaviour()
        if request.worker not in self._needs_mb:
            hungry = world.tempts(Fault.OUT_OF_MEMORY, 0.3)
            self._needs_mb[request.worker] = random.choice((550, 1000, 2500, 9000)) if hungry else 100
        behaviour = Behaviour(
            seconds=random.uniform(0, 20) if world.chance(self._finishing) else math.inf,
            memory_mb=self._needs_mb[request.worker],
            ignores_sigterm=world.chance(0.2),
            seconds_to_launch=random.choice((0, 0.2, 3)),
            seconds_to_fill_memory=random.uniform(0, 5),
            seconds_to_stop=random.choice((0, 1)),
        )
        if node == self._bad_node:
            return replace(behaviour, seconds=random.uniform(0, 1), exit_code=_ON_BAD_NODE)
        if world.tempts(Fault.WORKER_CRASH, 0.2):
            return replace(behaviour, seconds=random.uniform(0, 15), exit_code=_CRASHED)
        if world.strikes(Fault.WORKER_HANG, 0.05, request.worker):
            return replace(behaviour, seconds_to_launch=math.inf)
        return behaviour

    def requested(self, container: SimulatedContainer) -> None:
        self._truth.requested(container)

    def started(self, container: SimulatedContainer) -> None:
        self._truth.started(container)
        chatty = self._world.chance(self._chatty)
        if chatty or self._truth.specs[container.request.launch.profile].health == "report":
            self._world.within(0, 1, lambda: self._report(container, chatty))

    def ended(self, container: SimulatedContainer, exit: ContainerExit) -> None:
        faults = {
            ExitStatus.EXCEEDED_PHYSICAL_MEMORY: Fault.OUT_OF_MEMORY,
            _CRASHED: Fault.WORKER_CRASH,
            _ON_BAD_NODE: Fault.BAD_NODE,
        }
        if exit.status in faults:
            self._world.record(faults[exit.status], container.request.worker)
        self._truth.ended(container, exit)

    def _report(self, container: SimulatedContainer, chatty: bool) -> None:
        world, request = self._world, container.request
        if request.id not in self._truth.live:
            return
        chatty = chatty and not world.healed
        healthy, busy = not (chatty and world.chance(0.1)), chatty and world.chance(0.7)
        world.trace("worker", "%s reports healthy=%s, busy=%s", request.worker, healthy, busy)

        def go_on() -> None:
            if chatty:
                world.within(5, 25, lambda: self._report(container, chatty))

        self.send_report(Report(request.worker, healthy, busy, request.attempt), go_on)

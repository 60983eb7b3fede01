"""Drives the core directly, with many containers running, standing in for its resource manager."""

from __future__ import annotations

import time
from random import Random

from autoscaler.config.directive import Directive
from autoscaler.config.inheritance import resolve
from autoscaler.config.profile import Profile
from autoscaler.core.commands import Apply
from autoscaler.core.workforce import Workforce
from autoscaler.model.protocol import (
    ContainerExit,
    ContainerState,
    ContainerStatus,
    ExitStatus,
    ManagerInfo,
    Node,
    WatchBatch,
)

# A sample is the mean of many steps, so that work which is deferred and done in bulk counts too.
STEPS_PER_SAMPLE = 100
CONTAINERS_PER_NODE = 50
_KILLED = ContainerExit(137, out_of_memory=False)
_RELEASED = ContainerExit(ExitStatus.KILLED_BY_CONTROLLER)


class CoreHarness:
    def __init__(self, containers: int) -> None:
        self._now = 0.0
        self._size = containers
        self._core = Workforce(Random(0))
        self._core.registered(ManagerInfo("benchmark"))
        self._core.configure(resolve({"w": Profile(["work"], workers=containers)}), self._now)
        nodes = [Node(f"node{number}", 64 * 1024) for number in range(containers // CONTAINERS_PER_NODE)]
        self._core.observe(WatchBatch(nodes=nodes, snapshot=True), self._now)
        self._victims = [
            ContainerStatus(request.id, ContainerState.RUNNING, nodes[request.index % len(nodes)].id)
            for request in self._core.step(self._now).requests
        ]
        self._observe(*self._victims)
        Random(0).shuffle(self._victims)

    def seconds_per_exit(self) -> float:
        core = self._core
        start = time.perf_counter()
        for _ in range(STEPS_PER_SAMPLE):
            self._now += 0.01
            victim = self._victims.pop()
            ended = ContainerStatus(victim.id, ContainerState.ENDED, victim.node, exit=_KILLED)
            core.observe(WatchBatch([ended]), self._now)
            (replacement,) = core.step(self._now).requests
            self._observe(ContainerStatus(replacement.id, ContainerState.RUNNING, victim.node))
        return (time.perf_counter() - start) / STEPS_PER_SAMPLE

    def seconds_per_decision(self) -> float:
        """Times the decision to add a worker. Each is removed again, untimed, so that the pool keeps its size."""
        core, total = self._core, 0.0
        grow, shrink = (Apply((Directive("w", size),)) for size in (self._size + 1, self._size))
        for _ in range(STEPS_PER_SAMPLE):
            self._now += 0.01
            start = time.perf_counter()
            core.execute(grow, self._now)
            (request,) = core.step(self._now).requests
            total += time.perf_counter() - start
            self._observe(ContainerStatus(request.id, ContainerState.RUNNING, "node0"))
            core.execute(shrink, self._now)
            (released,) = core.step(self._now).releases
            self._observe(ContainerStatus(released, ContainerState.ENDED, "node0", exit=_RELEASED))
        return total / STEPS_PER_SAMPLE

    def _observe(self, *reports: ContainerStatus) -> None:
        self._core.observe(WatchBatch(reports), self._now)
        self._core.step(self._now)

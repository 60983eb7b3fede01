"""What one exit costs the core, in a large pool and in a small one."""

from __future__ import annotations

import time
from random import Random

from autoscaler.core.profile import Profile, resolve
from autoscaler.core.resources import ContainerExit, ContainerReport, ContainerState, ManagerInfo, Node, Update
from autoscaler.core.workforce import Workforce
from benchmarks.results import Result, Series, interleave

SMALL = 100
EXITS_PER_SAMPLE = 100
CONTAINERS_PER_NODE = 50
_KILLED = ContainerExit(137, out_of_memory=False)


class RunningPool:
    """The core alone, with this class as its manager."""

    def __init__(self, containers: int) -> None:
        self._now = 0.0
        self._core = Workforce(Random(0))
        self._core.registered(ManagerInfo("benchmark"))
        self._core.configure(resolve({"w": Profile(["work"], workers=containers)}), self._now)
        nodes = [Node(f"node{number}", 64 * 1024) for number in range(containers // CONTAINERS_PER_NODE)]
        self._core.observe(Update(nodes=nodes, snapshot=True), self._now)
        self._victims = [
            ContainerReport(request.id, ContainerState.RUNNING, nodes[request.index % len(nodes)].id)
            for request in self._core.settle(self._now).requests
        ]
        self._core.observe(Update(self._victims), self._now)
        self._core.settle(self._now)
        Random(0).shuffle(self._victims)

    def seconds_per_exit(self) -> float:
        """A mean, so that work which is put off and done in bulk counts too."""
        core = self._core
        start = time.perf_counter()
        for _ in range(EXITS_PER_SAMPLE):
            self._now += 0.01
            victim = self._victims.pop()
            ended = ContainerReport(victim.id, ContainerState.ENDED, victim.node, exit=_KILLED)
            core.observe(Update([ended]), self._now)
            (replacement,) = core.settle(self._now).requests
            core.observe(Update([ContainerReport(replacement.id, ContainerState.RUNNING, victim.node)]), self._now)
            core.settle(self._now)
        return (time.perf_counter() - start) / EXITS_PER_SAMPLE


def run(quick: bool) -> list[Result]:
    rounds, size = (3, 2_000) if quick else (50, 100_000)
    large = RunningPool(size)
    # A second crash would back off, so the small pool is made anew for each sample.
    measured, floor = interleave(rounds, large.seconds_per_exit, lambda: RunningPool(SMALL).seconds_per_exit())
    timings = Series(f"{size:,} containers", measured), Series(f"{SMALL} containers", floor)
    return [Result("One exit in the core", *timings, 2)]

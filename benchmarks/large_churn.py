"""Memory and the store's size over a million exits, through the controller and its store in one process."""

from __future__ import annotations

import psutil

from autoscaler import Profile
from autoscaler.controller.controller import Registered
from autoscaler.model.protocol import (
    ContainerExit,
    ContainerState,
    ContainerStatus,
    ExitStatus,
    ManagerInfo,
    Node,
    WatchBatch,
)
from benchmarks.large_in_process import durable_controller, step
from benchmarks.results import BYTES, Result, Series

_NODE = Node("node", 2**30)
_PREEMPTED = ContainerExit(ExitStatus.PREEMPTED, 143, out_of_memory=False)
_CONTAINER_LIFETIME_SECONDS = 600


def run(quick: bool) -> list[Result]:
    workers, exits = (100, 1_000) if quick else (1_000, 1_000_000)
    sizes = []
    with durable_controller({"w": Profile(["work"], workers=workers)}) as (controller, folder):
        now = 0.0
        snapshot = WatchBatch(nodes=[_NODE], snapshot=True)
        requests = step(controller, now, Registered(ManagerInfo("benchmark")), snapshot).requests
        for so_far in range(workers, exits + 1, workers):
            running = [ContainerStatus(each.id, ContainerState.RUNNING, _NODE.id) for each in requests]
            step(controller, now, WatchBatch(running))
            now += _CONTAINER_LIFETIME_SECONDS
            ended = [ContainerStatus(each.id, ContainerState.ENDED, _NODE.id, exit=_PREEMPTED) for each in requests]
            requests = step(controller, now, WatchBatch(ended)).requests
            if len(requests) != workers:
                raise RuntimeError(f"{len(requests):,} of {workers:,} workers were replaced")
            if so_far in (exits // 10, exits):
                stored = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
                sizes.append((psutil.Process().memory_info().rss, stored))
    return [
        Result(
            f"{what} after {exits:,} exits",
            Series("at the end", [late], BYTES),
            Series(f"after {exits // 10:,}", [early], BYTES),
            1.1,
        )
        for what, early, late in zip(("Memory", "The state folder"), *sizes, strict=True)
    ]

"""Time and memory at ten times the size, for the controller, its store and the simulated manager in one process."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from autoscaler import Directive, Profile
from autoscaler.controller.controller import Call, Input, Registered
from autoscaler.controller.resource_manager.session import ManagerSession
from autoscaler.core.commands import Apply
from autoscaler.managers.server.applications import Application, ApplicationTable
from autoscaler.managers.simulated.backend import SimulatedCluster
from autoscaler.managers.simulated.clock import VirtualClock
from autoscaler.model.protocol import AllocateBatch, ContainerRequest, Node
from benchmarks.large_in_process import durable_controller, in_new_process, step
from benchmarks.results import BYTES, SECONDS, Result, Series

BASE_SIZES = {"containers": 10_000, "profiles": 1_000, "nodes": 1_000, "directives": 1_000}


class _Work(NamedTuple):
    profiles: dict[str, Profile]
    nodes: int
    workers: int
    directives: int = 0


class _NoListener:
    def changed(self, application: Application) -> None: ...

    def log_changed(self, application: Application, request: ContainerRequest, *, ended: bool) -> None: ...


def run(quick: bool) -> Iterator[Result]:
    for dimension, base_size in BASE_SIZES.items():
        sizes = (base_size // 100, base_size // 10) if quick else (base_size, 10 * base_size)
        rounds = [[in_new_process(_cost, dimension, size) for size in sizes] for _ in range(1 if quick else 3)]
        for position, (what, unit) in enumerate((("time", SECONDS), ("memory", BYTES))):
            small, large = (
                Series(f"{size:,}", [each[side][position] for each in rounds], unit) for side, size in enumerate(sizes)
            )
            # A quick run's memory growth may be zero, which allows no ratio target.
            yield Result(f"Ten times the {dimension}: {what}", large, small, 10 if small.median else None)


def _work(dimension: str, size: int) -> _Work:
    match dimension:
        case "containers":
            return _Work({"w": Profile(["work"], workers=size)}, 100, size)
        case "profiles":
            return _Work({f"p{number}": Profile(["work"], workers=1) for number in range(size)}, 100, size)
        case "nodes":
            return _Work({"w": Profile(["work"], per_node=True)}, size, size)
    return _Work({"w": Profile(["work"], workers=100)}, 100, 100, size)


def _cost(dimension: str, size: int) -> tuple[float, float]:
    """Returns the seconds until all workers are ready and all directives applied, and the resident bytes added."""
    work, clock, process = _work(dimension, size), VirtualClock(), psutil.Process()
    before, start = process.memory_info().rss, time.perf_counter()
    with durable_controller(work.profiles) as (controller, _):
        cluster = SimulatedCluster(clock, (Node(f"node-{number}", 2**30) for number in range(work.nodes)))
        table, manager_session = (
            ApplicationTable(cluster, _NoListener(), lambda: "only"),
            ManagerSession(controller.registration),
        )
        session = table.register(controller.registration, clock.now)
        manager_session.registered(session)
        cursor = 0

        def run_until_idle(*inputs: Input) -> None:
            nonlocal cursor
            while True:
                clock.run_for(0.001)
                update = table.changes(session, cursor)
                cursor = update.cursor
                manager_session.submit(step(controller, clock.now, *inputs, update))
                inputs = ()
                if not manager_session.has_work:
                    return
                allocation = manager_session.next_call()
                assert isinstance(allocation, AllocateBatch)
                table.allocate(session, allocation, clock.now)
                manager_session.acknowledged(allocation)

        run_until_idle(Registered(table.info))
        for number in range(1, work.directives + 1):
            run_until_idle(Call(Apply((Directive("w", work.workers + number % 2),))))
        cost = time.perf_counter() - start, process.memory_info().rss - before
        ready = sum(profile.ready for profile in controller.workforce.ledger.all_profiles())
    if ready != work.workers:
        raise RuntimeError(f"{ready:,} workers are ready, not {work.workers:,}")
    return cost

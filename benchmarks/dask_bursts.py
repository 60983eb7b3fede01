"""Bursts of short tasks on `ElasticCluster.adapt(0, 8)`, beside Dask's own `LocalCluster.adapt(0, 8)`."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import psutil
from distributed import Client, LocalCluster

from autoscaler.integrations.dask import ElasticCluster
from benchmarks.results import Result, Series
from benchmarks.workers import TIMEOUT, now

TASK_SECONDS = 0.2
MEMORY = "300MiB"
SAMPLE_SECONDS = 0.05


@dataclass(frozen=True)
class Load:
    title: str
    bursts: Sequence[tuple[float, int]]
    """For each burst, the idle seconds before it and its number of tasks."""
    targets: tuple[float | None, float | None] = (None, None)
    """The highest acceptable ratios to `LocalCluster`, for the makespan and for worker-seconds."""


REGULAR = Load("Three bursts", [(0, 200), (10, 200), (10, 200)], (1, 0.75))
IRREGULAR = Load("Irregular gaps", [(0, 120), (0.5, 40), (3, 90), (1.5, 20), (0.2, 110), (4, 60), (2, 30), (0.8, 130)])
QUICK = Load("One burst", [(0, 4)])


class Sample(NamedTuple):
    makespan: float
    worker_seconds: float


class WorkerTimer:
    """Measures each worker process's lifetime from outside, by polling the process table."""

    def __init__(self) -> None:
        self._lifetimes: dict[int, tuple[float, float]] = {}
        self._workers: set[int] = set()
        self._known = set(psutil.pids())
        self._alive: set[int] = set()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    @property
    def worker_seconds(self) -> float:
        return sum(last - first for pid, (first, last) in self._lifetimes.items() if pid in self._workers)

    def wait_for_none(self) -> None:
        deadline = now() + TIMEOUT
        while self._alive:
            if now() > deadline:
                raise TimeoutError(f"workers were still running {TIMEOUT:g} s after the last task")
            time.sleep(SAMPLE_SECONDS)

    def _watch(self) -> None:
        ours: set[int] = set()
        while not self._done.wait(SAMPLE_SECONDS):
            moment, present = now(), set(psutil.pids())
            for pid in present - self._known:
                if _check(pid, _descends_from_us):
                    ours.add(pid)
                    self._lifetimes[pid] = (moment, moment)
            # A lifetime ends at the first poll that misses the process, so the polling delays at both ends cancel.
            for pid in ours:
                self._lifetimes[pid] = (self._lifetimes[pid][0], moment)
            self._known = present
            ours &= present
            # Check on every poll: a new process shows its own command line only after it calls exec.
            self._workers |= {pid for pid in ours - self._workers if _check(pid, _is_worker)}
            self._alive = ours & self._workers


def _check(pid: int, predicate: Callable[[psutil.Process], bool]) -> bool:
    try:
        return predicate(psutil.Process(pid))
    except psutil.Error:
        return False


def _descends_from_us(process: psutil.Process) -> bool:
    return any(parent.pid == os.getpid() for parent in process.parents())


def _is_worker(process: psutil.Process) -> bool:
    return bool({"--multiprocessing-fork", "autoscaler.integrations.dask"} & set(process.cmdline()))


def elastic() -> Any:
    return ElasticCluster(n_workers=0, threads_per_worker=1, memory=MEMORY)


def local() -> Any:
    return LocalCluster(n_workers=0, threads_per_worker=1, memory_limit=MEMORY, dashboard_address="127.0.0.1:0")


def measure(make_cluster: Callable[[], Any], load: Load, maximum: int) -> Sample:
    with make_cluster() as cluster, Client(cluster) as client, WorkerTimer() as timer:
        cluster.adapt(minimum=0, maximum=maximum)
        start = now()
        for quiet, tasks in load.bursts:
            time.sleep(quiet)
            client.gather(client.map(time.sleep, [TASK_SECONDS] * tasks, pure=False))
        makespan = now() - start
        timer.wait_for_none()
    return Sample(makespan, timer.worker_seconds)


def run(quick: bool) -> list[Result]:
    rounds, maximum, loads = (1, 1, [QUICK]) if quick else (3, 8, [REGULAR, IRREGULAR])
    results = []
    for load in loads:
        ours: list[Sample] = []
        dasks: list[Sample] = []
        for number in range(rounds):
            for samples, make_cluster in [(ours, elastic), (dasks, local)][:: -1 if number % 2 else 1]:
                samples.append(measure(make_cluster, load, maximum))
        for field, (figure, target) in enumerate(zip(("makespan", "worker-seconds"), load.targets, strict=True)):
            measured = Series("`ElasticCluster`", [sample[field] for sample in ours])
            floor = Series("`LocalCluster`", [sample[field] for sample in dasks])
            results.append(Result(f"Dask, {load.title.lower()}: {figure}", measured, floor, target))
    return results

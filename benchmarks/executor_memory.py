"""What growing in place costs a task, and what sizing each worker gains over sizing all for the largest task."""

from __future__ import annotations

import multiprocessing
import random
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from functools import partial

from autoscaler import Executor
from benchmarks.results import Result, Series, interleave
from benchmarks.task_work import accumulate, hold, nothing

# Such a task outgrows 128, 256 and 512 MiB.
_START_MB, _GROWN_TASK_MB = 128, 600
# With the interpreter, a small task fits 64 MiB, and a large one needs a worker of 512: half of the node.
_SMALL_MB, _LARGE_MB, _WORKER_MB, _NODE_MB = 35, 350, 64, 1024
_TASK_SECONDS = 0.2


def run(quick: bool) -> Iterator[Result]:
    rounds, tasks, large = (1, 10, 1) if quick else (5, 200, 4)
    shuffler = random.Random(0)

    def mixed_job(executor: Callable[[], futures.Executor]) -> float:
        sizes = shuffler.sample([_LARGE_MB, _SMALL_MB], tasks, counts=[large, tasks - large])
        start = time.perf_counter()
        with executor() as running:
            assert list(running.map(hold, sizes, [_TASK_SECONDS] * tasks)) == sizes
        return time.perf_counter() - start

    standard = partial(futures.ProcessPoolExecutor, mp_context=multiprocessing.get_context("forkserver"))
    sides = (partial(Executor, 2, memory=_START_MB), partial(standard, 2))
    grown, unlimited = interleave(2 * rounds - 1, *(partial(_one_large_task, each) for each in sides))
    title = "A task that outgrows its size three times, in place"
    yield Result(title, Series("`Executor`", grown), Series("no limit", unlimited), 1.2)

    sides = (partial(Executor, 16, memory=_WORKER_MB, manager={"memory": _NODE_MB}), partial(standard, 2))
    ours, safe = interleave(rounds, *(partial(mixed_job, each) for each in sides))
    title = f"{tasks} waiting tasks, {large} of them ten times as large"
    yield Result(title, Series("`Executor`, up to 16", ours), Series("`ProcessPoolExecutor`, 2", safe), 0.333)


def _one_large_task(executor: Callable[[], futures.Executor]) -> float:
    """Times the task from the driver, so that a restart would count. The worker has already started."""
    with executor() as running:
        running.submit(nothing).result()
        start = time.perf_counter()
        running.submit(accumulate, _GROWN_TASK_MB).result()
        return time.perf_counter() - start

"""What `Executor` itself costs for each task, beside other executors. Every side has two workers."""

from __future__ import annotations

import logging
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from autoscaler import Executor
from benchmarks.peers import why_absent
from benchmarks.results import Result, Series, interleave
from benchmarks.task_work import MIB, identity, nothing
from benchmarks.workers import pause_between_samples

WORKERS = 2
_STANDARD = "`ProcessPoolExecutor`"
_OURS = "`Executor`"

Submit = Callable[..., futures.Future[Any]]
Opener = Callable[[], AbstractContextManager[Submit]]


@contextmanager
def _submitting(executor: futures.Executor) -> Iterator[Submit]:
    with executor:
        yield executor.submit


def _standard() -> AbstractContextManager[Submit]:
    return _submitting(futures.ProcessPoolExecutor(WORKERS, multiprocessing.get_context("fork")))


@contextmanager
def _pebble() -> Iterator[Submit]:
    from pebble import ProcessPool

    with ProcessPool(WORKERS, context=multiprocessing.get_context("fork")) as pool:
        yield lambda function, *arguments: pool.schedule(function, arguments)


def _loky() -> AbstractContextManager[Submit]:
    from loky import ProcessPoolExecutor

    return _submitting(ProcessPoolExecutor(WORKERS))


@contextmanager
def _dask() -> Iterator[Submit]:
    from distributed import Client

    options = {"threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1", "silence_logs": logging.ERROR}
    with Client(n_workers=WORKERS, **options) as client:
        yield client.get_executor(pure=False).submit


def _ours() -> AbstractContextManager[Submit]:
    return _submitting(Executor(WORKERS, idle_timeout="1h"))


# The sides that fork come first, before the others have started threads.
_OPENERS: dict[str, Opener] = {_STANDARD: _standard, "pebble": _pebble, "loky": _loky, _OURS: _ours}


def run(quick: bool) -> Iterator[Result]:
    rounds, tasks, calls, payload = (1, 200, 20, MIB) if quick else (11, 10_000, 1000, 100 * MIB)
    openers = {name: opener for name, opener in _OPENERS.items() if name in (_STANDARD, _OURS) or not why_absent(name)}
    with ExitStack() as stack:
        sides = {name: _warm(stack.enter_context(opener())) for name, opener in openers.items()}
        rates = _compare(rounds, {name: partial(_rate, submit, tasks) for name, submit in sides.items()})
        latencies = _compare(rounds, {name: partial(_round_trip, submit, calls) for name, submit in sides.items()})
        data = os.urandom(payload)
        transfers = _compare(rounds, {name: partial(_transfer, submit, data) for name, submit in sides.items()})
    starts = _compare(
        rounds, {name: partial(_first_result, openers[name]) for name in openers.keys() & {"loky", _OURS}}
    )
    if not why_absent("Dask"):  # Measured apart, since an idle Dask cluster takes processor time from the others.
        with _dask() as submit:
            rates["Dask"] = [_rate(_warm(submit), tasks // 20) for _ in range(min(rounds, 3))]
        starts["Dask"] = [_first_result(_dask) for _ in range(min(rounds, 3))]

    ours, *peers = (
        Series(name, rates.get(name, ()), "a second") for name in (_OURS, "pebble", _STANDARD, "loky", "Dask")
    )
    yield Result("Empty tasks", ours, peers=peers, at_least=round(max(each.median for each in peers if each.values)))
    yield _result("One task, there and back", latencies, _STANDARD, 1, "pebble", "loky")
    yield _result("From the constructor to a first result", starts, "loky", 3, "Dask")
    yield _result(f"{payload // MIB} MiB, there and back", transfers, "loky", 1.2, _STANDARD)


def _compare(rounds: int, sides: dict[str, Callable[[], float]]) -> dict[str, list[float]]:
    return dict(zip(sides, interleave(rounds, *sides.values()), strict=True))


def _result(title: str, samples: dict[str, list[float]], floor: str, max_ratio: float, *peers: str) -> Result:
    ours, first, *others = (Series(name, samples.get(name, ())) for name in (_OURS, floor, *peers))
    return Result(title, ours, first, max_ratio if first.values else None, others)


def _warm(submit: Submit) -> Submit:
    for future in [submit(time.sleep, 0.3) for _ in range(WORKERS)]:
        future.result()
    return submit


def _rate(submit: Submit, tasks: int) -> float:
    pause_between_samples()
    start = time.perf_counter()
    for future in [submit(nothing) for _ in range(tasks)]:
        future.result()
    return tasks / (time.perf_counter() - start)


def _round_trip(submit: Submit, calls: int) -> float:
    pause_between_samples()
    start = time.perf_counter()
    for _ in range(calls):
        submit(nothing).result()
    return (time.perf_counter() - start) / calls


def _transfer(submit: Submit, data: bytes) -> float:
    pause_between_samples()
    start = time.perf_counter()
    returned = submit(identity, data).result()
    seconds = time.perf_counter() - start
    assert returned == data
    return seconds


def _first_result(opener: Opener) -> float:
    pause_between_samples()
    start = time.perf_counter()
    with opener() as submit:
        submit(nothing).result()
        return time.perf_counter() - start

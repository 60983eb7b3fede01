"""What a service's controller costs while its workers run and nothing happens."""

from __future__ import annotations

import time

import psutil

from benchmarks.large_service import LargeService
from benchmarks.results import Result, Series


def run(quick: bool) -> list[Result]:
    size, seconds = (100, 0.1) if quick else (1_000, 20)
    with LargeService(size) as service:
        service.seconds_to_scale(size)
        before, start = _processor_seconds(service.controller), time.perf_counter()
        time.sleep(seconds)
        share = (_processor_seconds(service.controller) - before) / (time.perf_counter() - start)
    return [Result(f"An idle pool of {size:,}", Series("controller", [100 * share], "% of a core"), at_most=0.5)]


def _processor_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system

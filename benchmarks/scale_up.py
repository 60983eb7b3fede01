"""From no workers to the last one's first sign of life."""

from __future__ import annotations

import subprocess
from contextlib import ExitStack

from autoscaler import Pool, Profile
from benchmarks.results import Result, Series, interleave
from benchmarks.workers import SignsOfLife, let_settle, now


def run(quick: bool) -> list[Result]:
    rounds, workers = (2, 5) if quick else (11, 50)
    start_ups: list[float] = []

    def on_pool() -> float:
        # A new pool each time, so that no sample gains from what an earlier one set up.
        created = now()
        with Pool({"w": Profile(signs.command, memory="32MiB")}) as pool:
            start_ups.append(now() - created)
            let_settle()
            start = now()
            pool.scale("w", workers)
            return max(sign.time for sign in signs.take(workers)) - start

    def bare() -> float:
        with ExitStack() as stack:
            let_settle()
            start = now()
            for _ in range(workers):
                stack.callback(stack.enter_context(subprocess.Popen(signs.command)).kill)
            return max(sign.time for sign in signs.take(workers)) - start

    with SignsOfLife() as signs:
        measured, floor = interleave(rounds, on_pool, bare)
    return [
        Result(f"0 to {workers} workers", Series("pool", measured), Series("`Popen`", floor), 1.5),
        Result("Starting an empty pool", Series("pool", start_ups[1:])),
    ]

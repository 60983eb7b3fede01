"""From SIGKILL to the replacement's first sign of life."""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Generator
from contextlib import closing

from autoscaler import Pool, Profile
from benchmarks.results import Result, Series, interleave
from benchmarks.workers import TIMEOUT, SignsOfLife, let_settle, now


def run(quick: bool) -> list[Result]:
    rounds = 3 if quick else 40
    with SignsOfLife() as signs, Pool({"w": Profile(signs.command, memory="32MiB")}) as pool:
        # A worker's first retry is immediate but later ones back off, so each is killed only once.
        pool.scale("w", rounds + 1)
        victims = signs.take(rounds + 1)

        def on_pool() -> float:
            pool.wait_ready("w", TIMEOUT)
            let_settle()
            start = now()
            os.kill(victims.pop().pid, signal.SIGKILL)
            return signs.take(1)[0].time - start

        with closing(_bare_loop(signs)) as bare:
            measured, floor = interleave(rounds, on_pool, lambda: next(bare))
    return [Result("SIGKILL to replacement started", Series("pool", measured), Series("`Popen` loop", floor), 3)]


def _bare_loop(signs: SignsOfLife) -> Generator[float, None, None]:
    process = subprocess.Popen(signs.command)
    try:
        signs.take(1)
        while True:
            let_settle()
            start = now()
            os.kill(process.pid, signal.SIGKILL)
            process.wait()
            process = subprocess.Popen(signs.command)
            yield signs.take(1)[0].time - start
    finally:
        process.kill()
        process.wait()

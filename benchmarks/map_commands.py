"""Times `autoscaler map` over commands that do nothing, from start to exit, beside xargs, GNU parallel and `run`."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable, Iterator

from benchmarks.peers import program_of
from benchmarks.results import Result, Series, interleave
from benchmarks.workers import now, pause_between_samples

_AUTOSCALER = (sys.executable, "-m", "autoscaler")


def run(quick: bool) -> Iterator[Result]:
    rounds, count = (1, 20) if quick else (7, 2000)
    inputs = "".join(f"{number}\n" for number in range(count)).encode()

    def timer(*command: str) -> Callable[[], float]:
        def sample() -> float:
            pause_between_samples()
            start = now()
            subprocess.run(command, check=True, input=inputs, stdout=subprocess.DEVNULL)
            return now() - start

        return sample

    ours, xargs = interleave(
        rounds, timer(*_AUTOSCALER, "map", "-j", "2", "--", "true"), timer("xargs", "-P", "2", "-n", "1", "true")
    )
    parallel = program_of("GNU parallel")
    slower = {
        "GNU parallel": timer(parallel, "--will-cite", "-j", "2", "true") if parallel else None,
        "`run -j 2`": timer(*_AUTOSCALER, "run", "-n", str(count), "-j", "2", "--", "true"),
    }
    peers = [
        Series(name, [sample() for _ in range(min(rounds, 3))] if sample else ()) for name, sample in slower.items()
    ]
    yield Result(f"`map -j 2` over {count:,} of `true`", Series("`map`", ours), Series("`xargs -P 2`", xargs), 2, peers)

"""How long `autoscaler simulate` takes over a made-up trace, from its start to its output."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random

from benchmarks.results import Result, Series

SETTINGS = {
    "a fixed pool": ["--set", "workers=60"],
    "following demand, mostly at max_workers": ["--set", "max_workers=20"],
    "following demand": [],
    "following demand, learning memory": ["--set", "learn_memory=true"],
}


def write_trace(path: Path, tasks: int) -> None:
    """Writes tasks of about 30 s for five profiles: bursts of 1,000 at five a second, ten idle minutes apart."""
    random, now = Random(0), 0.0
    with path.open("w") as file:
        file.write("submit,duration,memory,profile\n")
        for number in range(tasks):
            now += random.expovariate(5) + (0 if number % 1000 else 600)
            duration, memory = random.expovariate(1 / 30), random.lognormvariate(5.5, 0.5)
            file.write(f"{now:.3f},{duration:.2f},{memory:.0f},p{random.randrange(5)}\n")


def _time(trace: Path, flags: list[str], tasks: int) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "autoscaler", "simulate", str(trace), "--startup", "10s", "--json", *flags]
    (replayed,) = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["runs"]
    if replayed["finished"] != tasks:
        raise RuntimeError(f"only {replayed['finished']} of {tasks} tasks finished")
    return time.perf_counter() - start


def run(quick: bool) -> Iterator[Result]:
    rounds, tasks = (1, 100) if quick else (3, 100_000)
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.csv")
        write_trace(trace, tasks)
        for label, flags in SETTINGS.items():
            samples = [_time(trace, flags, tasks) for _ in range(rounds)]
            yield Result(f"Replaying {tasks:,} tasks", Series(label, samples))

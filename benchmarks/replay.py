"""How long `autoscaler simulate` takes over a made-up trace, from its start to its output."""

from __future__ import annotations

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from random import Random

SETTINGS = {
    "A fixed pool": ["--set", "workers=60"],
    "Following demand, mostly at max_workers": ["--set", "max_workers=20"],
    "Following demand": [],
    "Following demand, learning memory": ["--set", "learn_memory=true"],
}


def write_trace(path: Path, tasks: int) -> None:
    """Five profiles. Bursts of 1,000 tasks of about 30 s, five a second, with ten quiet minutes between them."""
    random, now = Random(0), 0.0
    with path.open("w") as file:
        file.write("submit,duration,memory,profile\n")
        for number in range(tasks):
            now += random.expovariate(5) + (0 if number % 1000 else 600)
            duration, memory = random.expovariate(1 / 30), random.lognormvariate(5.5, 0.5)
            file.write(f"{now:.3f},{duration:.2f},{memory:.0f},p{random.randrange(5)}\n")


def _time(trace: Path, flags: list[str], tasks: int) -> tuple[float, float]:
    """Seconds on the clock, and of the processor."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    command = [sys.executable, "-m", "autoscaler", "simulate", str(trace), "--startup", "10s", "--json", *flags]
    (run,) = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["runs"]
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    if run["finished"] != tasks:
        raise SystemExit(f"only {run['finished']} of {tasks} tasks finished")
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"| {arguments.tasks:,} tasks | Median seconds | Of the processor |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.csv")
        write_trace(trace, arguments.tasks)
        for title, flags in SETTINGS.items():
            samples = [_time(trace, flags, arguments.tasks) for _ in range(arguments.rounds)]
            clock, processor = map(statistics.median, zip(*samples, strict=True))
            print(f"| {title} | {clock:.1f} | {processor:.1f} |", flush=True)


if __name__ == "__main__":
    main()

"""The driver's time and memory at ten times the inputs, for `Executor` and for `autoscaler map`."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from tempfile import TemporaryDirectory

from benchmarks.results import BYTES, SECONDS, Result, Series

_EXECUTOR = """
import sys
from autoscaler import Executor
with Executor(2) as executor:
    assert sum(executor.map(bool, sys.stdin)) > 0
"""
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


def run(quick: bool) -> Iterator[Result]:
    sizes = (10, 100) if quick else (10_000, 100_000)
    for name, rounds in (("`Executor`", 3), ("`map`", 1)):
        samples = [[_cost(name, size) for size in sizes] for _ in range(1 if quick else rounds)]
        for position, (what, unit) in enumerate((("time", SECONDS), ("memory", BYTES))):
            small, large = (
                Series(f"{size:,}", [each[side][position] for each in samples], unit) for side, size in enumerate(sizes)
            )
            yield Result(f"Ten times the inputs of {name}: {what}", large, small, 10)


def _cost(name: str, inputs: int) -> tuple[float, float]:
    """Returns the seconds that a whole driver takes, and its peak resident bytes."""
    with TemporaryDirectory(prefix="bench-") as folder:
        mapping = ["-m", "autoscaler", "map", "-j", "2", "-k", "--state-dir", f"{folder}/state", "--", "echo"]
        command = [sys.executable, *(mapping if name == "`map`" else ["-c", _EXECUTOR])]
        with open(f"{folder}/inputs", "w+") as lines:
            lines.writelines(f"input-{number}\n" for number in range(inputs))
            lines.seek(0)
            start = time.perf_counter()
            with subprocess.Popen(command, stdin=lines, stdout=subprocess.DEVNULL) as driver:
                _, status, usage = os.wait4(driver.pid, 0)
        if status:
            raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
        return time.perf_counter() - start, usage.ru_maxrss * _MAXRSS_BYTES

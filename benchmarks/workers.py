"""The worker that every side of a comparison starts, and the pipe on which it reports its start."""

from __future__ import annotations

import os
import select
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple, Self

TIMEOUT = 60.0

# The worker reads the clock itself, so the delay until the benchmark reads the pipe does not count.
_WORKER = """
import os, sys, time
now = time.clock_gettime(time.CLOCK_MONOTONIC)
os.write(os.open(sys.argv[1], os.O_WRONLY), b"%10d %20.9f" % (os.getpid(), now))
time.sleep(600)
"""
_RECORD_BYTES = 31


class Startup(NamedTuple):
    pid: int
    time: float


def now() -> float:
    """Reads a monotonic clock that all processes share."""
    return time.clock_gettime(time.CLOCK_MONOTONIC)


def pause_between_samples() -> None:
    """Waits briefly, so that the cleanup after one sample does not slow the next."""
    time.sleep(0.05)


class StartupPipe:
    """A named pipe on which each worker started with `command` writes its pid and start time."""

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="autoscaler-benchmark-")
        path = os.path.join(self._folder.name, "alive")
        os.mkfifo(path)
        self._pipe = os.open(path, os.O_RDWR)  # Open for writing too, so that a read never sees end of file.
        script = Path(self._folder.name, "worker.py")
        script.write_text(_WORKER)
        self.command = [sys.executable, str(script), path]
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._pipe)
        self._folder.cleanup()

    def take(self, count: int) -> list[Startup]:
        return [self._next() for _ in range(count)]

    def _next(self) -> Startup:
        if not select.select([self._pipe], [], [], TIMEOUT)[0]:
            raise TimeoutError(f"no worker started within {TIMEOUT:g} s")
        pid, moment = os.read(self._pipe, _RECORD_BYTES).split()
        return Startup(int(pid), float(moment))

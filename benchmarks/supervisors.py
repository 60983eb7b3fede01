"""One interface to programs that start and restart workers, implemented for the pool and for bare `Popen`."""

from __future__ import annotations

import os
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar, Self

from autoscaler import Pool, Profile
from benchmarks.workers import TIMEOUT, now


class Supervisor(ABC):
    """Starts a number of workers, and replaces any that die."""

    label: ClassVar[str]

    def __init__(self, command: list[str], workers: int, folder: Path, cleanup: ExitStack) -> None:
        self.command, self.workers, self.folder, self.cleanup = command, workers, folder, cleanup

    @classmethod
    @contextmanager
    def ready(cls, command: list[str], workers: int) -> Iterator[Self]:
        """Yields a supervisor that is running and has no workers yet."""
        with TemporaryDirectory(prefix="bench-") as folder, ExitStack() as cleanup:
            supervisor = cls(command, workers, Path(folder), cleanup)
            supervisor.prepare()
            yield supervisor

    @abstractmethod
    def prepare(self) -> None: ...

    @abstractmethod
    def start_workers(self) -> None: ...

    def prepare_kill(self, pid: int) -> Callable[[], None]:
        """Does any setup that should not be timed, and returns a function that kills the worker.

        `pid` is the process id as the worker itself sees it.
        """
        return lambda: os.kill(pid, signal.SIGKILL)


class DurablePool(Supervisor):
    label = "pool"

    def prepare(self) -> None:
        start = now()
        pool = Pool({"w": Profile(self.command, memory="32MiB")}, state_dir=self.folder / "state")
        self._pool = self.cleanup.enter_context(pool)
        self.seconds_to_start = now() - start

    def start_workers(self) -> None:
        self._pool.scale("w", self.workers)

    def prepare_kill(self, pid: int) -> Callable[[], None]:
        self._pool.wait_ready("w", TIMEOUT)
        return super().prepare_kill(pid)


class BarePopen(Supervisor):
    label = "`Popen`"

    def prepare(self) -> None:
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def start_workers(self) -> None:
        for _ in range(self.workers):
            self._start()

    def prepare_kill(self, pid: int) -> Callable[[], None]:
        def kill_and_replace() -> None:
            os.kill(pid, signal.SIGKILL)
            self._processes.pop(pid).wait()
            self._start()

        return kill_and_replace

    def _start(self) -> None:
        # A session for each worker, as in the pool. Linux may share CPU time by session, which would favour the pool.
        process = self.cleanup.enter_context(subprocess.Popen(self.command, start_new_session=True))
        self.cleanup.callback(process.kill)
        self._processes[process.pid] = process

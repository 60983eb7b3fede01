"""Reaps every child of this process as soon as it exits."""

from __future__ import annotations

import asyncio
import os
import resource
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple


class ChildExit(NamedTuple):
    pid: int
    code: int
    """The exit code, or the negated number of the signal that killed the child."""
    usage: resource.struct_rusage


def reap() -> list[ChildExit]:
    """Reaps every child that has exited, without blocking."""
    child_exits = []
    with suppress(ChildProcessError):
        while (result := os.wait4(-1, os.WNOHANG))[0]:
            child_exits.append(ChildExit(result[0], os.waitstatus_to_exitcode(result[1]), result[2]))
    return child_exits


class Reaper:
    """Reaps only on the event loop's thread, so a child's pid is safe to signal until `on_exits` reports it.

    Where it can, a thread waits for exits and wakes the loop. SIGCHLD is only the fallback, since a few hundred at once
    overflow the loop's wake-up socket, which then drops other signals too.
    """

    def __init__(self, on_exits: Callable[[list[ChildExit]], None], portable: bool) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_exits = on_exits
        self._portable = portable
        self._armed = threading.Event()
        self._closed = False
        if portable:
            self._loop.add_signal_handler(signal.SIGCHLD, self._collect)
        else:
            threading.Thread(target=self._wait_for_exits, name="reaper", daemon=True).start()
        self._loop.call_soon(self._collect)

    def expect_child(self) -> None:
        """Wakes the waiting thread, which sleeps while the process has no children."""
        self._armed.set()

    def close(self) -> None:
        self._closed = True
        self._armed.set()
        if self._portable:
            self._loop.remove_signal_handler(signal.SIGCHLD)

    def _wait_for_exits(self) -> None:
        while self._armed.wait() and not self._closed:
            self._armed.clear()
            with suppress(ChildProcessError, RuntimeError):  # There are no children, or the loop has closed.
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
                self._loop.call_soon_threadsafe(self._collect)

    def _collect(self) -> None:
        if self._closed:
            return
        try:
            if child_exits := reap():
                self._on_exits(child_exits)
        finally:
            self._armed.set()

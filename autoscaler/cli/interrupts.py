"""Keeps a foreground job responsive to the signals that end it."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, Self

from autoscaler.api.transport.base import in_thread
from autoscaler.cli.render.streams import StallTimer

STOPPING_NOTE = "Stopping the workers; interrupt again to kill them."
UNREAD_OUTPUT = "interrupted before all of the output had been written"

_INTERVAL = 0.05
_PATIENCE = 5.0
"""How long a step may take after a signal. A reader that takes nothing for as long has stalled."""
_PATIENCE_WITH_A_STALLED_READER = 0.3
# How long a reader gets for the workers' last output: after the SIGTERM or SIGHUP that stopped them, whose sender will
# not repeat it as a user would a Ctrl-C, and after any later signal.
_TIME_FOR_OUTPUT = 15.0
_TIME_FOR_OUTPUT_IF_REPEATED = 1.5


class Interrupts:
    """Counts signals, while the job's steps run on other threads.

    A handler that raised could do so in the middle of any cleanup, and could not end a write to a full pipe for good.
    """

    def __init__(self) -> None:
        self.count = 0
        self.exit_code = 0
        """That of the latest signal, or 0 if there has been none."""
        self._was_interrupted = False
        self._stall = StallTimer()
        self._earlier_handlers: dict[int, Callable[..., object] | int | None] = {}

    def __enter__(self) -> Self:
        # SIGHUP stays ignored under nohup.
        hangup = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
        for number in (signal.SIGINT, signal.SIGTERM, *hangup):
            self._earlier_handlers[number] = signal.signal(number, self._record)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._earlier_handlers.items():
            # The process is about to exit, and one more Ctrl-C would only add a traceback.
            signal.signal(number, signal.SIG_IGN if self.count and number == signal.SIGINT else handler)

    def _record(self, number: int, frame: object) -> None:
        self.count += 1
        self.exit_code = 128 + number

    def start_pool(self, start: Callable[[], object]) -> bool:
        """Returns False if it was interrupted, and the start then failed or took too long."""
        starting = in_thread(start)
        wait_unless(starting, lambda: bool(self.count))
        if not wait([starting], _PATIENCE).done or (self.count and starting.exception()):
            return False
        starting.result()
        return True

    def stop_pool(
        self,
        stopping: Future[Any],
        kill: Callable[[], None],
        *,
        was_interrupted: bool,
        until: Callable[[], bool] = lambda: False,
    ) -> None:
        """Waits for a stop, or until the condition holds. A signal beyond the one that began it calls `kill`."""
        self._was_interrupted = was_interrupted
        if not wait_unless(stopping, lambda: until() or self.count > was_interrupted) and not until():
            in_thread(kill)
            wait_unless(stopping, until)

    def wait_for_output(self, writing: Future[Any], until: Callable[[], bool] = lambda: False) -> bool:
        """Waits for workers' output to be written. Returns False if the condition or a signal ended the wait."""
        if self._was_interrupted and self.count == 1:
            limit = math.inf if self.exit_code == 128 + signal.SIGINT else _TIME_FOR_OUTPUT
            is_done = self._wait_patiently(writing, limit, lambda: until() or self.count > 1)
            if is_done or self.count == 1:
                return is_done
        return self._wait_patiently(writing, _TIME_FOR_OUTPUT_IF_REPEATED, until)

    def write(self, write: Callable[[], object]) -> bool:
        """Calls a function that writes messages. Returns False if it is blocked, and a signal ended the wait."""
        writing = in_thread(write)
        if is_done := self._wait_patiently(writing):
            writing.result()
        return is_done

    def _wait_patiently(
        self, step: Future[Any], limit: float = _PATIENCE, until: Callable[[], bool] = lambda: False
    ) -> bool:
        """Returns whether the step is done. From a signal on, it waits for `limit` seconds, or less in a stall."""
        if wait_unless(step, lambda: bool(self.count) or until()):
            return True
        began = time.monotonic()

        def is_overdue() -> bool:
            has_stalled = self._stall.seconds() > (_PATIENCE if self.count == 1 else _TIME_FOR_OUTPUT_IF_REPEATED)
            return time.monotonic() - began > (_PATIENCE_WITH_A_STALLED_READER if has_stalled else limit)

        return wait_unless(step, lambda: until() or is_overdue())


def wait_unless(future: Future[Any], condition: Callable[[], bool]) -> bool:
    """Waits until the future is done, and returns True; or until the condition holds, and returns False."""
    while not (future.done() or condition()):
        wait([future], _INTERVAL)
    return future.done()

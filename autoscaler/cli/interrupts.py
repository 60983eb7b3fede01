"""Keeps a foreground job responsive to the signals that end it."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, Self

from autoscaler.api.transport.base import in_thread
from autoscaler.cli.render.streams import is_output_blocked

STOPPING_NOTE = "Stopping the workers; interrupt again to kill them."
UNREAD_OUTPUT = "interrupted before all of the output had been written"

_INTERVAL = 0.05
# After a signal, how long a step may still take: any step, a blocked one that writes workers' output, and a blocked
# one that writes our own.
_PATIENCE = 5.0
_PATIENCE_WITH_OUTPUT = 1.5
_PATIENCE_WITH_MESSAGES = 0.2


class Interrupts:
    """Counts signals, while the job's steps run on other threads.

    A handler that raised could do so in the middle of any cleanup, and could not end a write to a full pipe for good.
    """

    def __init__(self) -> None:
        self.count = 0
        self.exit_code = 0
        """That of the latest signal, or 0 if there has been none."""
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
        if not self._wait_patiently(starting, _PATIENCE) or (self.count and starting.exception()):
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
        if not wait_unless(stopping, lambda: until() or self.count > was_interrupted) and not until():
            in_thread(kill)
            wait_unless(stopping, until)

    def wait_for_output(self, writing: Future[Any], until: Callable[[], bool] = lambda: False) -> bool:
        """Waits for workers' output to be written. Returns False if the condition or a signal ended the wait."""
        return self._wait_patiently(writing, _PATIENCE_WITH_OUTPUT, until)

    def write(self, write: Callable[[], object]) -> bool:
        """Calls a function that writes messages. Returns False if it is blocked, and a signal ended the wait."""
        writing = in_thread(write)
        if is_done := self._wait_patiently(writing, _PATIENCE_WITH_MESSAGES):
            writing.result()
        return is_done

    def _wait_patiently(self, step: Future[Any], if_blocked: float, until: Callable[[], bool] = lambda: False) -> bool:
        if wait_unless(step, lambda: bool(self.count) or until()):
            return True
        began = time.monotonic()
        return wait_unless(
            step, lambda: until() or time.monotonic() - began > (if_blocked if is_output_blocked() else _PATIENCE)
        )


def wait_unless(future: Future[Any], condition: Callable[[], bool]) -> bool:
    """Waits until the future is done, and returns True; or until the condition holds, and returns False."""
    while not (future.done() or condition()):
        wait([future], _INTERVAL)
    return future.done()

"""The entry point of a task worker."""

from __future__ import annotations

import os
import signal
import sys

from autoscaler.tasks.wire import STOP_SIGNAL, Kind
from autoscaler.tasks.worker.channel import DriverGone, connect

_SECONDS_TO_EXIT = 5


def main() -> None:
    """Runs the driver's tasks, one at a time, until the driver closes the connection."""
    stop_signal = signal.Signals[os.environ.pop(STOP_SIGNAL, "SIGTERM")]
    if stop_signal == signal.SIGINT:  # A task would end with KeyboardInterrupt as its result, and not be run again.
        signal.signal(stop_signal, signal.SIG_DFL)
    try:
        channel = connect()
    except OSError as error:
        sys.exit(f"autoscaler: cannot reach the driver: {error}")
    try:
        kind, body = channel.receive()
        if kind == Kind.SET_UP_CALLS:
            from autoscaler.tasks.worker.calls import serve_calls

            serve_calls(channel, body)
        elif kind == Kind.SET_UP_COMMANDS:
            from autoscaler.tasks.worker.commands import serve_commands

            serve_commands(channel, body, stop_signal)
        else:
            sys.exit(f"autoscaler: the driver refused this worker: {body.decode(errors='replace')}")
    except DriverGone:
        # A thread that a task left running would keep the interpreter from exiting.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_SECONDS_TO_EXIT)

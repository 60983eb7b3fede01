"""Writes to stdout and stderr, and tells whether their readers have stalled or left."""

from __future__ import annotations

import io
import os
import select
import signal
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

_WATCH_INTERVAL = 0.1


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # Another program has made the pipe or terminal non-blocking.
            select.select([], [descriptor], [])


class _WholeWrites(io.FileIO):
    def write(self, data: Any) -> int:
        write_all(self.fileno(), data)
        return len(data)


@contextmanager
def unbuffered_output() -> Iterator[None]:
    """Takes the buffers off stdout and stderr. A thread blocked on one holds its lock, so Python could not exit."""
    with redirect_stdout(_unbuffered(sys.stdout)), redirect_stderr(_unbuffered(sys.stderr)):
        yield


def _unbuffered(stream: TextIO) -> TextIO:
    try:
        file = _WholeWrites(stream.fileno(), "w", closefd=False)
    except io.UnsupportedOperation:
        return stream
    return io.TextIOWrapper(file, stream.encoding, stream.errors, write_through=True)


def is_output_blocked() -> bool:
    """Whether a write to stdout or stderr would have to wait for its reader."""
    with suppress(OSError):
        return len(select.select([], [sys.stdout, sys.stderr], [], 0)[1]) < 2
    return False


def has_lost_reader(stream: TextIO) -> bool:
    """Whether the stream is a pipe that nobody reads any more. Unlike a write, it can tell while there is no output."""
    with suppress(OSError):
        mode, poll = os.fstat(stream.fileno()).st_mode, select.poll()
        poll.register(stream, select.POLLERR | select.POLLHUP)
        return (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)) and bool(poll.poll(0))
    return False


@contextmanager
def exiting_if_reader_leaves() -> Iterator[None]:
    """Ends the process as SIGPIPE would, without waiting for a write. The block must have nothing to clean up."""
    stream, is_over = sys.stdout, threading.Event()

    def watch() -> None:
        while not is_over.wait(_WATCH_INTERVAL):
            if has_lost_reader(stream):
                os._exit(128 + signal.SIGPIPE)

    threading.Thread(target=watch, name="reader", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def drop_buffered_output(stream: TextIO) -> None:
    """Empties the stream's buffer into the null device, so that Python's flush at exit neither fails nor blocks."""
    with suppress(OSError), open(os.devnull, "wb") as null, open(os.dup(stream.fileno()), "wb") as original:
        os.dup2(null.fileno(), stream.fileno())
        stream.flush()
        os.dup2(original.fileno(), stream.fileno())

"""Writes to stdout and stderr, and tells whether their readers have stalled or left."""

from __future__ import annotations

import fcntl
import io
import os
import select
import signal
import stat
import sys
import termios
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

_WATCH_INTERVAL = 0.1
_PAGE_BYTES = 4096

_written_at: dict[int, float] = {}
"""When a write to each descriptor last returned, on the monotonic clock."""


def write_all(descriptor: int, data: bytes) -> None:
    rest, piece = memoryview(data), len(data)
    # A write returns only once all of it is taken, so a long one would hide a slow reader's progress.
    if piece > _PAGE_BYTES and not stat.S_ISREG(os.fstat(descriptor).st_mode):
        piece = _PAGE_BYTES
    while rest:
        try:
            rest = rest[os.write(descriptor, rest[:piece]) :]
            _written_at[descriptor] = time.monotonic()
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


class StallTimer:
    """Tells a reader that has stalled from one that is slow. It must be polled."""

    def __init__(self) -> None:
        self._unread: dict[int, bytes] = {}
        self._read_at = 0.0

    def seconds(self) -> float:
        """Returns for how long a full stdout or stderr has taken nothing, or 0 if neither is full."""
        try:
            descriptors = {sys.stdout.fileno(), sys.stderr.fileno()}
            full = descriptors.difference(select.select([], descriptors, [], 0)[1])
        except OSError:
            return 0.0
        now = time.monotonic()
        for descriptor in full:
            # A pipe has room only after a whole page is read, which takes long for a shell's `read`.
            with suppress(OSError):
                unread = fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4))
                if self._unread.setdefault(descriptor, unread) != unread:
                    self._unread[descriptor], self._read_at = unread, now
        return now - max(self._read_at, *(_written_at.get(each, 0.0) for each in full)) if full else 0.0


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

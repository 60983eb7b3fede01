"""Shows the progress of `autoscaler run`: with a live table on a terminal, or as plain lines in a pipe."""

from __future__ import annotations

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Self, TextIO

from autoscaler._util.text import escape_control_chars
from autoscaler.cli.render.status import profile_lines
from autoscaler.cli.render.streams import has_lost_reader
from autoscaler.model.events import Event, EventKind
from autoscaler.model.status import PoolStatus

_LIVE_INTERVAL = 0.1
_PLAIN_INTERVAL = 2.0
_MOST_UNDRAWN_LINES = 5000


class PlainDisplay:
    """Writes lines as they come. It has no table, so it adds a line when a profile keeps waiting for workers."""

    _interval = _PLAIN_INTERVAL

    def __init__(self, status: Callable[[], PoolStatus], stream: TextIO) -> None:
        self._status = status
        self._stream = stream
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._ticker = threading.Thread(target=self._tick_until_closed, name="display", daemon=True)
        self._reasons: dict[str, Counter[str]] = {}

    def __enter__(self) -> Self:
        self._ticker.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        self._ticker.join()

    def wants(self, event: Event) -> bool:
        """Returns whether the event should be shown as a line."""
        return event.kind != EventKind.DEFINED

    def has_lost_reader(self) -> bool:
        return has_lost_reader(self._stream)

    def show(self, line: str, *, stderr: bool) -> None:
        with self._lock:
            (sys.stderr if stderr else self._stream).write(line + "\n")

    def _tick_until_closed(self) -> None:
        while not self._closed.wait(self._interval):
            try:
                self._tick()
            except OSError:
                return  # The output is closed. The job gets the same error at its next write, and handles it.

    def _tick(self) -> None:
        for profile in self._status().profiles.values():
            if not profile.states.keys() & {"pending", "starting"}:
                self._reasons.pop(profile.name, None)
                continue
            seen = self._reasons.setdefault(profile.name, Counter())
            # Every start takes a moment, so a starting worker's reason is shown only once it has been seen twice, as
            # with an image that cannot be pulled. Pending workers are reported once, whatever the reason.
            is_pending = "pending" in profile.states
            reason = "" if is_pending else profile.waiting_for.partition(": ")[2]
            seen[reason] += 1
            if seen[reason] == (1 if is_pending else 2):
                self.show(escape_control_chars(f"waiting: {profile.waiting_for}"), stderr=False)


class LiveDisplay(PlainDisplay):
    """Writes lines above a live table of profiles. Lines are batched, because each write redraws the table."""

    _interval = _LIVE_INTERVAL

    def __init__(self, status: Callable[[], PoolStatus], stream: TextIO) -> None:
        from rich.console import Console
        from rich.live import Live

        super().__init__(status, stream)
        self._live = Live(
            console=Console(file=stream),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._undrawn: list[str] = []

    def __enter__(self) -> Self:
        self._live.start()
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        with suppress(OSError):  # The terminal may have been closed.
            self._tick()
        with suppress(OSError):
            self._live.stop()

    def wants(self, event: Event) -> bool:
        """Returns whether the event should be shown as a line. Routine events are not, since the table shows them."""
        if event.kind == EventKind.EXITED:
            return event.cause not in ("completed", "stopped")
        return event.kind in (EventKind.FAILED, EventKind.NODE_AVOIDED, EventKind.NOTICE, EventKind.HOLDING)

    def show(self, line: str, *, stderr: bool) -> None:
        if stderr and not sys.stderr.isatty():
            super().show(line, stderr=True)
            return
        with self._lock:
            self._undrawn.append(line)
            if len(self._undrawn) >= _MOST_UNDRAWN_LINES:
                self._draw_lines()

    def _tick(self) -> None:
        from rich.text import Text

        table = Text("\n" + "\n".join(profile_lines(self._status())), no_wrap=True, overflow="ellipsis")
        table.highlight_regex(r"(?m)^PROFILE .*$", "bold")
        with self._lock:
            self._draw_lines()
            self._live.update(table, refresh=True)

    def _draw_lines(self) -> None:
        from rich.segment import Segment, Segments

        lines, self._undrawn = self._undrawn, []
        if lines:
            self._live.console.print(Segments([Segment("\n".join(lines) + "\n")]), crop=False, end="")


def open_display(status: Callable[[], PoolStatus], *, keep_stdout_clear: bool) -> PlainDisplay:
    """Returns the display that suits the output. With `keep_stdout_clear`, it writes to stderr."""
    stream = sys.stderr if keep_stdout_clear else sys.stdout
    live = stream.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
    return (LiveDisplay if live else PlainDisplay)(status, stream)

"""Keeps a run's events as they come, and writes its page."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from autoscaler.core.errors import InvalidInput
from autoscaler.core.events import Event
from autoscaler.core.status import PoolStatus
from autoscaler.report.page import render
from autoscaler.report.timeline import rebuild

MOST_EVENTS = 500_000


class Recorder:
    """Checks `path` at once, so that a long run does not end with nowhere to write."""

    def __init__(self, path: Path) -> None:
        if path.is_dir():
            raise InvalidInput(f"cannot write the report to {path}: it is a folder; name a file, such as report.html")
        if not path.parent.is_dir():
            raise InvalidInput(f"cannot write the report to {path}: there is no folder {path.parent}")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InvalidInput(f"cannot write the report to {path}: permission denied")
        if path.is_file() and path.stat().st_size and path.suffix.lower() not in (".html", ".htm"):
            raise InvalidInput(f"the report would replace {path}; name a new file, or one that ends in .html")
        self.path = path
        self._events: deque[Event] = deque(maxlen=MOST_EVENTS)

    def add(self, event: Event) -> None:
        self._events.append(event)

    def extend(self, events: Iterable[Event]) -> None:
        self._events.extend(events)

    def write(
        self, name: str, state: str, *, status: PoolStatus | None = None, now: float = 0.0, simulated: bool = False
    ) -> None:
        page = render(rebuild(self._events, status, now), name, state, simulated=simulated)
        self.path.write_text(page, encoding="utf-8")

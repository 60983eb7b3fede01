"""Records which log files belong to which container, so that the next manager can serve and prune them.

The index has one JSON list per line. A container's last line wins.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from autoscaler.managers.backend import ContainerKey
from autoscaler.managers.logs.file import LogFile, Segment

_SPARE_LINES = 1000


@dataclass(slots=True)
class ContainerLog:
    key: ContainerKey
    stem: str = ""
    """The path of the container's files, without the suffix; empty until there is output."""
    streams: tuple[LogFile, LogFile] = field(default_factory=lambda: (LogFile([]), LogFile([])))

    @property
    def size(self) -> int:
        return sum(stream.size for stream in self.streams)

    def to_line(self) -> bytes:
        streams = ([(s.path, s.inode, s.start, s.size, s.sealed_at) for s in f.segments] for f in self.streams)
        return json.dumps([*self.key, *streams]).encode() + b"\n"

    @classmethod
    def from_line(cls, line: bytes) -> ContainerLog:
        application_id, container_id, *streams = json.loads(line)
        out, err = (LogFile([Segment(*values) for values in stream]) for stream in streams)
        return cls(ContainerKey(application_id, container_id), streams=(out, err))


class LogIndex:
    """The index file. Write errors are ignored, since they only hide some logs from the next manager."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines = 0

    def load(self) -> list[ContainerLog]:
        """Returns the recorded logs, least recently changed first."""
        logs: dict[ContainerKey, ContainerLog] = {}
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError):  # Skip a line that a crash or a full disk cut short.
                    log = ContainerLog.from_line(line)
                    logs.pop(log.key, None)
                    logs[log.key] = log
        return list(logs.values())

    def append(self, log: ContainerLog) -> None:
        self._lines += 1
        with suppress(OSError), self._path.open("ab", buffering=0) as file:
            file.write(log.to_line())

    def needs_compaction(self, count: int) -> bool:
        return self._lines > 2 * count + _SPARE_LINES

    def rewrite(self, lines: Iterable[bytes]) -> None:
        self._lines = 0
        draft = self._path.with_suffix(".new")
        with suppress(OSError):
            draft.write_bytes(b"".join(lines))
            draft.replace(self._path)

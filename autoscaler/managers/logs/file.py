"""One stream of one container on disk: a current file, and after rotation the one before it."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass

from autoscaler.managers.backend import LogPiece

ROTATED = ".1"


@dataclass(slots=True)
class Segment:
    path: str
    inode: int
    start: int
    """The logical offset of its first byte."""
    size: int = 0
    sealed_at: int = 0
    """Its modification time once it is complete. Inodes are reused, so they alone do not prove it ours."""

    def matches(self, status: os.stat_result) -> bool:
        return status.st_ino == self.inode and self.sealed_at in (0, status.st_mtime_ns)

    def is_ours(self) -> bool:
        try:
            return self.matches(os.lstat(self.path))
        except OSError:
            return False

    def seal(self) -> None:
        with suppress(OSError):
            if self.matches(status := os.lstat(self.path)):
                self.size, self.sealed_at = status.st_size, status.st_mtime_ns

    def delete(self) -> None:
        if self.is_ours():
            with suppress(OSError):
                os.unlink(self.path)


class LogFile:
    def __init__(self, segments: list[Segment]) -> None:
        self.segments = segments
        self._descriptor: int | None = None

    @property
    def size(self) -> int:
        return sum(segment.size for segment in self.segments)

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None

    def begin(self, path: str) -> None:
        """Start a new file, never over an existing one."""
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
        start = self.segments[-1].start + self.segments[-1].size if self.segments else 0
        self.segments.append(Segment(path, os.fstat(self._descriptor).st_ino, start))

    def append(self, data: bytes) -> int:
        """Returns how much was written."""
        written = 0 if self._descriptor is None else os.write(self._descriptor, data)
        self.segments[-1].size += written
        return written

    def rotate(self) -> None:
        """Set the current file aside, in place of the one before it."""
        self.close()
        *older, current = self.segments
        for segment in older:
            segment.delete()
        self.segments = [current]
        if current.is_ours() and not os.path.lexists(current.path + ROTATED):
            os.rename(current.path, current.path + ROTATED)
            current.path += ROTATED

    def read(self, offset: int, limit: int) -> LogPiece:
        for segment in self.segments:
            start = max(offset, segment.start)
            if start < segment.start + segment.size:
                with suppress(OSError), open(segment.path, "rb", buffering=0) as file:
                    if segment.matches(os.fstat(file.fileno())):
                        data = os.pread(file.fileno(), min(limit, segment.size), start - segment.start)
                        if data:
                            return LogPiece(data, start + len(data))
        return LogPiece(b"", offset)

    def close(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = None
        for segment in self.segments:
            if not segment.sealed_at:
                segment.seal()

    def delete(self) -> None:
        self.close()
        for segment in self.segments:
            segment.delete()

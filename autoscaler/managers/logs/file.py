"""One stream of one container on disk: a current file, and after rotation the one before it."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass

from autoscaler.managers.backend import LogPiece

ROTATED = ".1"


@dataclass(slots=True)
class Segment:
    """One file of a stream."""

    path: str
    inode: int
    start: int
    """The offset of the file's first byte within the whole stream."""
    size: int = 0
    sealed_at: int = 0
    """The file's mtime in ns once it is complete, else 0. Inodes are reused, so the inode alone cannot identify it."""

    def matches(self, status: os.stat_result) -> bool:
        return status.st_ino == self.inode and self.sealed_at in (0, status.st_mtime_ns)

    def is_ours(self) -> bool:
        """Whether the path still names the file that the manager wrote."""
        try:
            return self.matches(os.lstat(self.path))
        except OSError:
            return False

    def seal(self) -> None:
        """Records the file's final size and mtime."""
        with suppress(OSError):
            if self.matches(status := os.lstat(self.path)):
                self.size, self.sealed_at = status.st_size, status.st_mtime_ns

    def delete(self) -> None:
        if self.is_ours():
            with suppress(OSError):
                os.unlink(self.path)


class LogFile:
    """A stream's segments, oldest first. Offsets count from the start of the stream, so they survive rotation."""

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
        """Starts a new segment. Raises FileExistsError rather than overwrite a file."""
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
        start = self.segments[-1].start + self.segments[-1].size if self.segments else 0
        self.segments.append(Segment(path, os.fstat(self._descriptor).st_ino, start))

    def append(self, data: bytes) -> int:
        """Writes to the current segment, and returns the number of bytes written."""
        assert self._descriptor is not None
        written, segment = os.write(self._descriptor, data), self.segments[-1]
        size = os.lseek(self._descriptor, 0, os.SEEK_CUR)
        # If another program has truncated the file, its first byte is now a later one of the stream.
        segment.start += max(0, segment.size + written - size)
        segment.size = size
        return written

    def rotate(self) -> None:
        """Renames the current file to `*.1`, and deletes the previous one."""
        self.close()
        *older, current = self.segments
        for segment in older:
            segment.delete()
        self.segments = [current]
        if current.is_ours() and not os.path.lexists(current.path + ROTATED):
            os.rename(current.path, current.path + ROTATED)
            current.path += ROTATED

    def abandon_lost_files(self) -> None:
        """Lets go of the files that were deleted or moved, so that the next write starts a new one."""
        if self.is_open and not self.segments[-1].is_ours():
            self.close()
            last = self.segments[-1]
            self.segments = [Segment(last.path, 0, last.start + last.size)]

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

"""Names, bounds and serves the containers' log files."""

from __future__ import annotations

import logging
import os
import secrets
import tempfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from autoscaler.managers.backend import ContainerKey, LogPiece, NewOutput
from autoscaler.managers.logs.file import ROTATED
from autoscaler.managers.logs.index import ContainerLog, LogIndex
from autoscaler.model.errors import InvalidInput

logger = logging.getLogger(__name__)

MAX_ENDED_LOGS = 10_000
ENDED_LOGS_IN_LIMITS = 16
"""The total size of ended containers' logs, as a multiple of one stream's limit, beyond which the oldest go."""

_SUFFIXES = (".out", ".err")
_NOTHING = NewOutput(False, b"")


def open_logs(log_dir: str, run_dir: Path, limit_mb: int) -> Logs:
    return Logs(Path(log_dir).absolute() if log_dir else run_dir.absolute() / "logs", run_dir, limit_mb << 20)


class Logs:
    """Writes and reads containers' logs, and prunes those of ended containers. A `stream_limit` of 0 keeps all."""

    def __init__(self, folder: Path, run_dir: Path, stream_limit: int) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InvalidInput(
                f"cannot write logs in {folder} ({error.strerror}); set log_dir to a writable folder"
            ) from None
        self.folder = folder
        self._stream_limit = stream_limit
        self._live: dict[ContainerKey, ContainerLog] = {}
        self._ended: OrderedDict[ContainerKey, bytes] = OrderedDict()
        """Each ended container's line of the index, which takes a fraction of the memory that its objects would."""
        self._ended_size = 0
        self._dropping = False
        self._latest = _NOTHING
        self._index = LogIndex(run_dir / "logs.index")
        for log in self._index.load():
            self._retire(log)
        self._index.rewrite(self._ended.values())

    def write(self, key: ContainerKey, name: str, stderr: bool, data: bytes, loss: str = "") -> None:
        """Appends to a container's stream, in files called `name`. `loss` says why output before it is missing.

        Output that the disk refuses is left out of the files, but `take_latest` still returns it.
        """
        self._latest = NewOutput(stderr, data, loss=loss)
        log = self._live.get(key) or self._start(key)
        stream = log.streams[stderr]
        segment_limit = self._stream_limit // 2
        try:
            while data:
                if stream.is_open and 0 < segment_limit <= stream.segments[-1].size:
                    stream.rotate()
                if not stream.is_open:
                    self._begin(log, name, stderr)
                    self._update_index(log)
                space = segment_limit - stream.segments[-1].size if segment_limit else len(data)
                data = data[stream.append(data[:space]) :]
        except OSError as error:
            self._latest = self._latest._replace(is_logged=False)
            if not self._dropping:
                logger.warning("workers' logs are incomplete: cannot write in %s (%s)", self.folder, error.strerror)
            self._dropping = True

    def take_latest(self) -> NewOutput:
        """Returns the last write, and forgets it."""
        latest, self._latest = self._latest, _NOTHING
        return latest

    def end(self, key: ContainerKey) -> None:
        """Closes the container's files, which may be pruned from then on."""
        if log := self._live.pop(key, None):
            self._retire(log)
            self._update_index(log)

    def read(self, key: ContainerKey, stderr: bool, offset: int, limit: int) -> LogPiece:
        log = ContainerLog.from_line(self._ended[key]) if key in self._ended else self._live.get(key)
        return log.streams[stderr].read(offset, limit) if log else LogPiece(b"", offset)

    def restore_folder(self) -> None:
        """Makes the folder again if it is gone, and has running containers write to new files there."""
        if self.folder.is_dir():
            return
        with suppress(OSError):
            self.folder.mkdir()
            for log in self._live.values():
                for stream in log.streams:
                    stream.abandon_lost_files()

    def close(self) -> None:
        for key in list(self._live):
            self.end(key)

    def _start(self, key: ContainerKey) -> ContainerLog:
        # An adopted container's output is copied again from its beginning.
        if key in self._ended:
            for stream in self._forget(key).streams:
                stream.delete()
        return self._live.setdefault(key, ContainerLog(key))

    def _begin(self, log: ContainerLog, name: str, stderr: bool) -> None:
        """Opens a new file for the stream, under a name that no other container or run uses."""
        self.restore_folder()
        stream = log.streams[stderr]
        if log.stem and not os.path.lexists(log.stem + _SUFFIXES[stderr]):
            stream.begin(log.stem + _SUFFIXES[stderr])
            return
        for stem in self._stems(log.key, name):
            path = stem + _SUFFIXES[stderr]
            siblings = {stem + suffix + rotation for suffix in _SUFFIXES for rotation in ("", ROTATED)} - {path}
            if any(map(os.path.lexists, siblings)):
                continue
            try:
                stream.begin(path)
            except FileExistsError:
                continue
            # Another run may have claimed the same stem at the same moment, by creating its other stream.
            if not os.path.lexists(stem + _SUFFIXES[not stderr]):
                log.stem = stem
                return
            stream.close()
            stream.segments.pop().delete()

    def _stems(self, key: ContainerKey, name: str) -> Iterator[str]:
        stem = str(self.folder / name.replace("/", "_"))
        yield stem
        yield f"{stem}.{key.application_id[:12]}"
        while True:
            yield f"{stem}.{secrets.token_hex(4)}"

    def _retire(self, log: ContainerLog) -> None:
        """Closes a log and files it under the ended ones, then prunes those to their limits."""
        for stream in log.streams:
            stream.close()
        self._ended[log.key] = log.to_line()
        self._ended_size += log.size
        size_limit = self._stream_limit * ENDED_LOGS_IN_LIMITS
        while len(self._ended) > MAX_ENDED_LOGS or 0 < size_limit < self._ended_size:
            oldest = self._forget(next(iter(self._ended)))
            if self._stream_limit:
                for stream in oldest.streams:
                    stream.delete()

    def _forget(self, key: ContainerKey) -> ContainerLog:
        log = ContainerLog.from_line(self._ended.pop(key))
        self._ended_size -= log.size
        return log

    def _update_index(self, log: ContainerLog) -> None:
        self._index.append(log)
        if self._index.needs_compaction(len(self._ended) + len(self._live)):
            self._index.rewrite([*self._ended.values(), *(each.to_line() for each in self._live.values())])

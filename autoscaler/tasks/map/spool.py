"""Holds commands' output on disk until it is printed. Any number of outputs share one file."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from autoscaler.tasks.map.database import Database

_CHUNK_BYTES = 256 * 1024


class Spool:
    def __init__(self, database: Database) -> None:
        self._database = database
        with database.transaction() as connection:
            # An earlier run may have been killed during an attempt.
            connection.execute("DELETE FROM chunks WHERE output NOT IN (SELECT output FROM succeeded WHERE output)")
            (last_id,) = connection.execute("SELECT coalesce(max(output), 0) FROM succeeded").fetchone()
        self._ids = itertools.count(last_id + 1)

    def append(self, output_id: int | None, stdout: bytearray, stderr: bytearray) -> int:
        """Adds to an output, or begins one if `output_id` is None. Returns its id."""
        output_id = output_id or next(self._ids)
        rows = [(output_id, is_stderr, data) for is_stderr, data in enumerate((stdout, stderr)) if data]
        with self._database.transaction() as database:
            database.executemany("INSERT INTO chunks VALUES (?, ?, ?)", rows)
        return output_id

    def read(self, output_id: int, *, stderr: bool) -> Iterator[bytes]:
        """Yields one stream of an output. The database is free between chunks, however slow the caller is."""
        query = "SELECT rowid, data FROM chunks WHERE output = ? AND rowid > ? AND is_stderr = ? ORDER BY rowid LIMIT 1"
        position = 0
        while True:
            with self._database.transaction() as database:
                row = database.execute(query, (output_id, position, stderr)).fetchone()
            if not row:
                return
            position, data = row
            yield data

    def delete(self, output_id: int) -> None:
        with self._database.transaction() as database:
            database.execute("DELETE FROM chunks WHERE output = ?", (output_id,))

    def begin_printing(self, output_id: int, file_offset: int | None) -> None:
        """Records where an output is about to go, so that a later run can tell how much of it arrived."""
        if self._database.is_durable and file_offset is not None:
            with self._database.transaction() as database:
                database.execute("UPDATE job SET printing = ?, file_offset = ?", (output_id, file_offset))

    def interrupted_printing(self) -> tuple[int, int] | None:
        """Returns the id and file offset of an output that an earlier run began to print, and did not finish."""
        query = "SELECT printing, file_offset FROM job WHERE EXISTS (SELECT 1 FROM chunks WHERE output = printing)"
        with self._database.transaction() as database:
            row = database.execute(query).fetchone()
        return (row[0], row[1]) if row else None


class AttemptOutput:
    """The output of a running attempt. At most one chunk of it is in memory."""

    def __init__(self, spool: Spool) -> None:
        self.id: int | None = None
        """None until something has been spooled."""
        self._spool = spool
        self._buffers = (bytearray(), bytearray())

    @property
    def is_empty(self) -> bool:
        return not (self.id or any(self._buffers))

    def write(self, data: bytes | bytearray, *, stderr: bool) -> None:
        self._buffers[stderr].extend(data)
        if len(self._buffers[stderr]) >= _CHUNK_BYTES:
            self.flush()

    def flush(self) -> None:
        if any(self._buffers):
            self.id = self._spool.append(self.id, *self._buffers)
            self._buffers = (bytearray(), bytearray())

    def discard(self) -> None:
        if self.id:
            self._spool.delete(self.id)

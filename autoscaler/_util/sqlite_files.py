"""Keeps an open SQLite database at its path, though its files or its folder are deleted or renamed."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from autoscaler._util.files import file_id


class SqliteFiles:
    """The files of a database in WAL mode. SQLite goes on committing to them after they are deleted, with no error.

    Make it once the connection has read from the database, so that all the files exist.
    """

    def __init__(self, path: Path, connect: Callable[[], sqlite3.Connection]) -> None:
        self.path = path
        self._connect = connect
        self._side_files = [Path(f"{path}-wal"), Path(f"{path}-shm")]
        self._ids = self._read_ids()

    def lost(self) -> list[Path]:
        return [path for path, known in self._ids.items() if file_id(path) != known]

    def is_replaced(self) -> bool:
        """Whether another file is at the database's path."""
        return file_id(self.path) not in (None, self._ids[self.path])

    def rewrite(self, database: sqlite3.Connection) -> sqlite3.Connection:
        """Copies the database to its path, and returns a connection to the copy. On success, closes `database`."""
        draft = new_draft(self.path)
        with closing(sqlite3.connect(draft, isolation_level=None)) as copy:
            database.backup(copy)
        # If the old database is still there, this keeps it whole until the copy replaces it.
        database.execute("PRAGMA wal_checkpoint(PASSIVE)")
        for path in self._side_files:
            path.unlink(missing_ok=True)
        put_in_place(draft, self.path)
        try:
            replacement = self._connect()
        except sqlite3.Error:
            self.path.unlink()  # The next try would take it for another pool's.
            raise
        database.close()  # SQLite sees that its file has moved, and so leaves the new side files alone.
        self._ids = self._read_ids()
        return replacement

    def _read_ids(self) -> dict[Path, tuple[int, int] | None]:
        return {path: file_id(path) for path in (self.path, *filter(Path.exists, self._side_files))}


def new_draft(path: Path) -> Path:
    """Returns an empty file in which to write a database, so that an incomplete one at `path` always means damage."""
    draft = path.with_suffix(".new")
    for suffix in ("", "-journal", "-wal", "-shm"):
        Path(f"{draft}{suffix}").unlink(missing_ok=True)
    draft.touch(0o600)
    return draft


def put_in_place(draft: Path, path: Path) -> None:
    """Renames the draft, and waits until its name, and that of its folder, are on disk."""
    draft.rename(path)
    for folder in (path.parent, path.parent.parent):
        with suppress(PermissionError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

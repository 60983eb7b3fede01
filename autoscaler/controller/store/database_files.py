"""Keeps an open SQLite database at its path, though its files or its folder are deleted or renamed."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from autoscaler._util.files import file_id
from autoscaler.controller.store.lock import FolderLock, taken_over
from autoscaler.model.errors import AutoscalerError, InvalidInput, Reason


class DatabaseFiles:
    """The files of a database in WAL mode. SQLite goes on committing to them after they are deleted, with no error.

    Make it once the connection has read from the database, so that all the files exist. It is not thread-safe.
    """

    def __init__(self, path: Path, lock: FolderLock, connect: Callable[[], sqlite3.Connection]) -> None:
        self._path = path
        self._lock = lock
        self._connect = connect
        self._side_files = [Path(f"{path}-wal"), Path(f"{path}-shm")]
        self._ids = self._read_ids()
        self._restored: list[Path] = []

    def restore(self, database: sqlite3.Connection) -> sqlite3.Connection:
        """Returns `database` if its files are in place. Otherwise copies it to its path, and connects to the copy.

        Raises STATE_IN_USE if the path now has another pool or database, and STATE_UNWRITABLE if copying fails.
        """
        if not (lost := [path for path, known in self._ids.items() if file_id(path) != known]):
            return database
        try:
            self._restored += self._lock.restore()
            if file_id(self._path) not in (None, self._ids[self._path]):
                raise taken_over(self._path.parent, f"another {self._path.name} has been put there")
            draft = new_draft(self._path)
            with closing(sqlite3.connect(draft, isolation_level=None)) as copy:
                database.backup(copy)
            # If the old database is still there, this keeps it whole until the copy replaces it.
            database.execute("PRAGMA wal_checkpoint(PASSIVE)")
            for path in self._side_files:
                path.unlink(missing_ok=True)
            put_in_place(draft, self._path)
            try:
                replacement = self._connect()
            except sqlite3.Error:
                self._path.unlink()  # The next try would take it for another pool's.
                raise
        except (OSError, sqlite3.Error, InvalidInput) as error:
            raise AutoscalerError(
                f"{lost[0]} is gone, and cannot be written again: {error}. Changes are refused until it can",
                Reason.STATE_UNWRITABLE,
            ) from None
        database.close()  # SQLite sees that its file has moved, and so leaves the new side files alone.
        self._ids = self._read_ids()
        self._restored += lost
        return replacement

    def restore_lock(self) -> list[Path]:
        """Restores the folder's lock. Returns every path that has been restored since the last call."""
        self._restored += self._lock.restore()
        restored, self._restored = self._restored, []
        return restored

    def _read_ids(self) -> dict[Path, tuple[int, int] | None]:
        return {self._path: file_id(self._path)} | {
            path: found for path in self._side_files if (found := file_id(path))
        }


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

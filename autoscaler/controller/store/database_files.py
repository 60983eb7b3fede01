"""Restores a state folder's lock and database after they are deleted or renamed."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable
from pathlib import Path

from autoscaler._util.files import let_deletion_finish
from autoscaler._util.sqlite_files import SqliteFiles
from autoscaler.controller.store.lock import FolderLock, taken_over
from autoscaler.model.errors import AutoscalerError, InvalidInput, Reason


class DatabaseFiles:
    """Make it once the connection has read from the database, so that all the files exist. It is not thread-safe."""

    def __init__(self, path: Path, lock: FolderLock, connect: Callable[[], sqlite3.Connection]) -> None:
        self._files = SqliteFiles(path, connect)
        self._lock = lock
        self._restored: list[Path] = []

    def restore(self, database: sqlite3.Connection) -> sqlite3.Connection:
        """Returns `database` if its files are in place. Otherwise copies it to its path, and connects to the copy.

        Raises STATE_IN_USE if the path now has another pool or database, and STATE_UNWRITABLE if copying fails.
        """
        files = self._files
        if not (lost := files.lost()):
            return database
        let_deletion_finish()
        try:
            self._restored += self._lock.restore()
            if files.is_replaced():
                raise taken_over(files.path.parent, f"another {files.path.name} has been put there")
            database = files.rewrite(database)
        except (OSError, sqlite3.Error, InvalidInput) as error:
            raise AutoscalerError(
                f"{lost[0]} is gone, and cannot be written again: {error}. Changes are refused until it can",
                Reason.STATE_UNWRITABLE,
            ) from None
        self._restored += lost
        return database

    def restore_lock(self) -> list[Path]:
        """Restores the folder's lock. Returns every path that has been restored since the last call."""
        self._restored += self._lock.restore()
        restored, self._restored = self._restored, []
        return restored

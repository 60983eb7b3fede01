"""The SQLite database that holds a job's journal and its spooled output."""

from __future__ import annotations

import os
import shlex
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from autoscaler._util.text import shortened
from autoscaler.controller.store.database_files import DatabaseFiles
from autoscaler.controller.store.lock import FolderLock
from autoscaler.controller.store.sqlite import DATABASE_NAME as POOL_DATABASE_NAME
from autoscaler.model.errors import AutoscalerError, InvalidInput, Reason
from autoscaler.tasks.map import DATABASE_NAME

FORMAT_VERSION = 1
_FILE_KIND = int.from_bytes(b"ascm")
_ADVICE = "use another folder, or delete it to start afresh"

_SCHEMA = (
    f"PRAGMA application_id = {_FILE_KIND}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
    # One row. The last two columns say which output was last being printed, and at what offset of the file on stdout.
    "CREATE TABLE job (command BLOB NOT NULL, printing INTEGER, file_offset INTEGER)",
    "CREATE TABLE succeeded (digest BLOB, occurrence INTEGER, output INTEGER, PRIMARY KEY (digest, occurrence))"
    " WITHOUT ROWID",
    "CREATE TABLE chunks (output INTEGER NOT NULL, is_stderr INTEGER NOT NULL, data BLOB NOT NULL)",
    "CREATE INDEX chunks_by_output ON chunks (output)",
)
# A commit survives the death of this process without waiting for the disk.
_SETTINGS = ("locking_mode = EXCLUSIVE", "synchronous = NORMAL", "secure_delete = OFF")


class Database:
    """Any thread may use it. Without a folder it is a temporary file, which vanishes however the process ends."""

    def __init__(self, folder: Path | None, command: bytes) -> None:
        """Holds the folder until `close`. Raises if it is in use, is unreadable, or belongs to another command."""
        self.is_durable = folder is not None
        self.is_resumed = False
        self._name = str(folder / DATABASE_NAME) if folder else "a temporary file (TMPDIR sets its folder)"
        self._lock = threading.RLock()
        self._files: DatabaseFiles | None = None
        with ExitStack() as cleanup:
            if folder:
                lock = cleanup.enter_context(closing(FolderLock(folder, "map")))
                if (folder / POOL_DATABASE_NAME).exists():
                    raise InvalidInput(f"{folder} holds the state of `autoscaler run` or of a service; {_ADVICE}")
            with self._translating_errors():
                path = folder.absolute() / DATABASE_NAME if folder else ""
                self._connection = _connect(path)
                cleanup.callback(lambda: self._connection.close())
                self._prepare(folder, command)
            if folder:
                self._files = DatabaseFiles(Path(path), lock, partial(_connect, path))
            self._cleanup = cleanup.pop_all()

    def restore_files(self) -> list[Path]:
        """Writes the state folder's files again if they are gone, and returns those that were."""
        if not self._files:
            return []
        with self._lock:
            self._connection = self._files.restore(self._connection)
            return self._files.restore_lock()

    def _prepare(self, folder: Path | None, command: bytes) -> None:
        execute = self._connection.execute
        self.is_resumed = bool(execute("SELECT count(*) FROM sqlite_master").fetchone()[0])
        if not self.is_resumed:
            execute("PRAGMA auto_vacuum = INCREMENTAL")
            execute(f"PRAGMA journal_mode = {'WAL' if folder else 'MEMORY'}")
            with self.transaction():
                for statement in _SCHEMA:
                    execute(statement)
                execute("INSERT INTO job (command) VALUES (?)", (command,))
            return
        kind, version = (execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version"))
        if kind != _FILE_KIND:
            raise self._unreadable(f"it is another program's database; {_ADVICE}")
        if version != FORMAT_VERSION:
            raise self._unreadable(f"its format, {version}, is newer than this release's; upgrade autoscaler")
        job = execute("SELECT command FROM job").fetchone()
        if not job or execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise self._unreadable("it is damaged; delete its folder to start afresh")
        if job[0] != command:
            stored = shortened(shlex.join(os.fsdecode(job[0]).split("\0")), 300)
            raise InvalidInput(f"{folder} holds the state of a different command, {stored}; {_ADVICE}")

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Commits at the end of the block, or else rolls back. A nested block is part of the outer one."""
        with self._lock, self._translating_errors():
            if self._connection.in_transaction:
                yield self._connection
                return
            with self._connection:
                self._connection.execute("BEGIN")
                yield self._connection

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise AutoscalerError(f"cannot write to {self._name}: {error}", Reason.STATE_UNWRITABLE) from None
        except sqlite3.Error as error:
            raise self._unreadable(f"{error}; {_ADVICE}") from None

    def _unreadable(self, problem: str) -> AutoscalerError:
        return AutoscalerError(f"cannot read {self._name}: {problem}", Reason.STATE_UNREADABLE)

    def close(self) -> None:
        with self._lock, self._cleanup, suppress(sqlite3.Error, AutoscalerError):
            self.restore_files()
            if self.is_durable:  # Gives back the space of output that has been printed.
                self._connection.executescript("PRAGMA incremental_vacuum")


def _connect(path: Path | str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    with ExitStack() as cleanup:
        cleanup.callback(connection.close)
        for setting in _SETTINGS:
            connection.execute(f"PRAGMA {setting}")
        cleanup.pop_all()
    return connection

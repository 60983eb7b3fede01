"""Opens a state folder: for one controller at a time, and only if what it holds can be trusted."""

from __future__ import annotations

import fcntl
import os
import sqlite3
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from autoscaler.controller.sqlite_store import FILE_KIND, FORMAT_VERSION, SCHEMA, SqliteStore, damaged, unwritable
from autoscaler.core.errors import AutoscalerError, Reason
from autoscaler.wire.sockets import make_private_folder

DATABASE_NAME = "state.db"
_LOCK_NAME = "controller.lock"
_SQLITE_HEADER = b"SQLite format 3\0"
_IDENTIFYING_PRAGMAS = ("application_id", "user_version")
_LARGEST_IDLE_WAL_BYTES = 8 * 1024 * 1024

# A POSIX lock is not inherited by a fork, which is why it is used; but it cannot tell this process's pools apart.
_held: dict[tuple[int, Path], str] = {}
_held_guard = threading.Lock()


class FolderLock:
    def __init__(self, folder: Path, pool_name: str) -> None:
        make_private_folder(folder)
        self._key = (os.getpid(), folder.resolve())
        holder = f"pool {pool_name}, process {os.getpid()}"
        with _held_guard:
            if self._key in _held:
                raise _in_use(folder, _held[self._key])
            self._descriptor = _lock(folder, holder)
            _held[self._key] = holder

    def close(self) -> None:
        with _held_guard:
            os.close(self._descriptor)
            del _held[self._key]


def _lock(folder: Path, holder: str) -> int:
    with ExitStack() as cleanup:
        try:
            descriptor = os.open(folder / _LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o600)
            cleanup.callback(os.close, descriptor)
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise _in_use(folder, os.read(descriptor, 1024).decode(errors="replace").strip()) from None
            # Written over in place, which works on a full disk too.
            os.pwrite(descriptor, holder.encode().ljust(512), 0)
        except OSError as error:
            raise unwritable(str(folder), error.strerror) from None
        cleanup.pop_all()
    return descriptor


def _in_use(folder: Path, holder: str) -> AutoscalerError:
    return AutoscalerError(
        f"the state folder {folder} is already in use by {holder or 'another pool'}; stop that, or use another folder",
        Reason.STATE_IN_USE,
    )


def open_store(folder: Path, pool_name: str) -> SqliteStore:
    path = folder / DATABASE_NAME
    with ExitStack() as cleanup:
        lock = cleanup.enter_context(closing(FolderLock(folder, pool_name)))
        try:
            if path.exists() or _has_log(path):
                _inspect(path)
            else:
                _create(path)
            database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            cleanup.callback(database.close)
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("PRAGMA synchronous = FULL")
            database.execute("PRAGMA fullfsync = ON")
            database.execute(f"PRAGMA journal_size_limit = {_LARGEST_IDLE_WAL_BYTES}")
        except (OSError, sqlite3.Error) as error:
            raise unwritable(str(path), error) from None
        cleanup.pop_all()
    return SqliteStore(database, str(path), lock.close)


def _has_log(path: Path) -> bool:
    log = Path(f"{path}-wal")
    return log.exists() and log.stat().st_size > 0


def _create(path: Path) -> None:
    """Made under another name, so that a database that is there but incomplete is always a damaged one."""
    draft = path.with_suffix(".new")
    for leftover in (draft, Path(f"{draft}-journal")):
        leftover.unlink(missing_ok=True)
    draft.touch(0o600)
    with closing(sqlite3.connect(draft, isolation_level=None)) as database:
        database.executescript(f"BEGIN; {SCHEMA} COMMIT; PRAGMA journal_mode = WAL;")
    draft.rename(path)
    for folder in (path.parent, path.parent.parent):
        with suppress(PermissionError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _inspect(path: Path) -> None:
    """Reads all of it without writing: an ordinary connection would fold the log into a file that we then refuse."""
    name = str(path)
    if not path.is_file():
        raise damaged(name, "the database is missing")
    with path.open("rb") as file:
        if file.read(len(_SQLITE_HEADER)) != _SQLITE_HEADER:
            raise damaged(name, "it is not an SQLite database")
    uri = f"{path.absolute().as_uri()}?{'mode=ro' if _has_log(path) else 'immutable=1'}"
    with closing(sqlite3.connect(uri, uri=True)) as database:
        try:
            ((kind,), (version,)) = (database.execute(f"PRAGMA {key}").fetchone() for key in _IDENTIFYING_PRAGMAS)
            if kind == FILE_KIND and version > FORMAT_VERSION:
                raise AutoscalerError(
                    f"the state in {name} has format {version}, newer than this version's {FORMAT_VERSION}, "
                    "and was left as it is; upgrade autoscaler",
                    Reason.STATE_UNREADABLE,
                )
            if (kind, version) != (FILE_KIND, FORMAT_VERSION):
                raise damaged(name, "it is not a pool's state")
            (finding,) = database.execute("PRAGMA integrity_check(1)").fetchone()
        except sqlite3.OperationalError:
            raise  # A full disk or a permission, not damage.
        except (sqlite3.Error, UnicodeDecodeError) as error:
            finding = str(error)
        if finding != "ok":
            raise damaged(name, finding.splitlines()[-1])
        store = SqliteStore(database, name)
        store.load()
        store.load_events()

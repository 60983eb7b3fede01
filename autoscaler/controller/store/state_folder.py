"""Opens a state folder: for one controller at a time, and only if what it holds can be trusted."""

from __future__ import annotations

import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from autoscaler.controller.store.sqlite import FILE_KIND, FORMAT_VERSION, SCHEMA, SqliteStore, damaged, unwritable
from autoscaler.core.workforce import Saved
from autoscaler.model.errors import AutoscalerError, InvalidInput, Reason
from autoscaler.model.events import Event
from autoscaler.rpc.sockets import make_private_folder

DATABASE_NAME = "state.db"
_LOCK_NAME = "controller.lock"
_SQLITE_HEADER = b"SQLite format 3\0"
# The log's two magic numbers, and what a power cut can leave of a log that held nothing yet.
_LOG_HEADERS = (b"\x37\x7f\x06\x82", b"\x37\x7f\x06\x83", bytes(4))
_HOLDER_BYTES = 512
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
            self._descriptor, self._found = _lock(folder, holder)
            _held[self._key] = holder

    def close(self) -> None:
        with _held_guard:
            with suppress(OSError):  # So that a start that is refused leaves the folder as it was.
                os.pwrite(self._descriptor, self._found, 0)
                os.ftruncate(self._descriptor, len(self._found))
            os.close(self._descriptor)
            del _held[self._key]


def _lock(folder: Path, holder: str) -> tuple[int, bytes]:
    """The locked file, and what it held."""
    with ExitStack() as cleanup:
        try:
            descriptor = os.open(folder / _LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o600)
            cleanup.callback(os.close, descriptor)
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise _in_use(folder, os.read(descriptor, _HOLDER_BYTES).decode(errors="replace").strip()) from None
            found = os.read(descriptor, _HOLDER_BYTES)
            with suppress(OSError):  # The name is only for a message, so a full disk need not stop us here.
                os.pwrite(descriptor, holder.encode().ljust(_HOLDER_BYTES)[-_HOLDER_BYTES:], 0)
        except OSError as error:
            raise unwritable(str(folder), error.strerror) from None
        cleanup.pop_all()
    return descriptor, found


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
                saved = _inspect(path)
            else:
                saved = Saved()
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
    store = SqliteStore(database, str(path), lock.close)
    store.preload(saved)
    return store


def read_events(folder: Path) -> list[Event]:
    """Takes no lock and writes nothing."""
    path = folder / DATABASE_NAME
    if not path.exists():
        raise InvalidInput(f"{folder} is not a state folder: it has no {DATABASE_NAME}")
    try:
        _inspect(path)
        with _read_only(path) as database:
            return SqliteStore(database, str(path)).load_events()
    except sqlite3.Error as error:
        raise AutoscalerError(f"cannot read the state in {path}: {error}", Reason.STATE_UNREADABLE) from None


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


def _begins_with(path: Path, *headers: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(max(map(len, headers))).startswith(headers)


@contextmanager
def _read_only(path: Path) -> Iterator[sqlite3.Connection]:
    """Even a reader rebuilds the log's index, unless it is told not to; and it makes one where there is none."""
    index = Path(f"{path}-shm")
    with ExitStack() as cleanup:
        if not _has_log(path):
            options = "immutable=1"
        elif index.exists():
            options = "mode=ro&readonly_shm=1"
        else:
            options = "mode=ro"
            cleanup.callback(index.unlink, missing_ok=True)
        yield cleanup.enter_context(closing(sqlite3.connect(f"{path.absolute().as_uri()}?{options}", uri=True)))


def _inspect(path: Path) -> Saved:
    """Reads all of it without writing: an ordinary connection would fold the log into a file that we then refuse."""
    name = str(path)
    if not path.is_file():
        raise damaged(name, "the database is missing")
    if not _begins_with(path, _SQLITE_HEADER):
        raise damaged(name, "it is not an SQLite database")
    # SQLite would take such a log for an empty one, and drop the commits in it without a word.
    if _has_log(path) and not _begins_with(Path(f"{path}-wal"), *_LOG_HEADERS):
        raise damaged(name, f"{path.name}-wal is not an SQLite log")
    with _read_only(path) as database:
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
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
                raise  # A full disk or a permission, not damage.
            finding = str(error)
        except (sqlite3.Error, UnicodeDecodeError) as error:
            finding = str(error)
        if finding != "ok":
            raise damaged(name, finding.splitlines()[-1])
        store = SqliteStore(database, name)
        store.load_events()
        return store.load()

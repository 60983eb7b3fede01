"""Records of this user's controllers and managers, kept apart from the folders that they work in.

A record is a file that its process keeps locked. A locked record shows that a folder's path is in use even after the
folder has been deleted. An unlocked one shows that its process was killed, and holds what is needed to clear up.
Records are an extra protection, so a pool runs without them where they cannot be written.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, Literal

from autoscaler._util.files import file_id
from autoscaler.model.errors import InvalidInput
from autoscaler.rpc.endpoints import make_private_folder

Kind = Literal["state", "temporary", "manager"]
"""The record of a controller's state folder, of its temporary folder, or of a manager's run folder."""


class ProcessRecord:
    """This process's record for one folder, until `close`."""

    def __init__(self, kind: Kind, folder: Path, content: bytes) -> None:
        self._name = _new_name(kind, folder)
        self._content = content
        self._path: Path | None = None
        self._descriptors: list[int] = []
        self.restore()

    def restore(self) -> None:
        """Writes the record, unless it is in place."""
        if (self._path and self._path.exists()) or not (home := _home()):
            return
        # It is locked before it gets its name, so that it is never taken for a dead process's.
        draft = home / f"{self._name}.new"
        with suppress(OSError), ExitStack() as undo:
            descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
            undo.callback(os.close, descriptor)
            undo.callback(draft.unlink)
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.write(descriptor, self._content)
            self._path = draft.rename(home / self._name)
            self._descriptors.append(descriptor)
            undo.pop_all()

    def update(self, content: bytes) -> None:
        self._content = content
        self.restore()
        with suppress(OSError, IndexError):
            os.ftruncate(self._descriptors[-1], os.pwrite(self._descriptors[-1], content, 0))

    def close(self) -> None:
        if self._path:  # Deleted before it is unlocked, so that it is never taken for a dead process's.
            with suppress(OSError):
                self._path.unlink()
        while self._descriptors:
            os.close(self._descriptors.pop())


def record_paths(kind: Kind, folder: Path | None = None) -> list[Path]:
    """Returns the records of one folder, or of all."""
    home, prefix = _home(), _prefix(folder)
    with suppress(OSError):
        if home:
            return [home / name for name in os.listdir(home) if name.startswith(prefix) and name.endswith(f".{kind}")]
    return []


def open_records(kind: Kind, folder: Path | None = None, *, live: bool) -> Iterator[BinaryIO]:
    """Yields the records whose processes live, or those whose processes are gone. Each is closed at the next step.

    Never ask for one of this process's own: closing the file would release its lock.
    """
    for path in record_paths(kind, folder):
        with ExitStack() as cleanup:
            try:
                file = cleanup.enter_context(open(path, "rb"))
            except OSError:
                continue
            if is_locked(file.fileno()) == live:
                yield file


def move_record(path: Path, kind: Kind, folder: Path) -> None:
    """Makes a record another folder's. It stays locked."""
    with suppress(OSError):
        path.rename(path.with_name(_new_name(kind, folder)))


def is_locked(descriptor: int) -> bool:
    """Whether another process holds a lock on the file, by `lockf` or by `flock`."""
    try:
        os.lockf(descriptor, os.F_TEST, 0)
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    # Unlock explicitly: a child forked just now shares the descriptor, so closing it would not release the lock.
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    return False


def _home() -> Path | None:
    """Returns the records' folder. TMPDIR comes second, since it may differ from one run to the next."""
    for parent in filter(None, ("/tmp", os.environ.get("TMPDIR"))):
        home = Path(parent, f"autoscaler-processes-{os.geteuid()}")
        with suppress(InvalidInput, OSError):
            if not home.is_symlink():
                make_private_folder(home)
                return home
    return None


def _new_name(kind: Kind, folder: Path) -> str:
    return f"{_prefix(folder)}{os.urandom(8).hex()}.{kind}"


def _prefix(folder: Path | None) -> str:
    """Returns how the names of a folder's records begin.

    Containers can share /tmp, and a pid or a path means something else in each, so the namespaces are part of the name.
    """
    pids, mounts = ((file_id(f"/proc/self/ns/{name}") or (0, 0))[1] for name in ("pid", "mnt"))
    if folder is None:
        return f"{pids}-"
    digest = hashlib.blake2b(b"%d %s" % (mounts, os.fsencode(os.path.realpath(folder))), digest_size=12)
    return f"{pids}-{digest.hexdigest()}-"

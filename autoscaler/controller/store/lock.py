"""The lock that keeps a state folder to one controller at a time."""

from __future__ import annotations

import fcntl
import os
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from autoscaler.controller.store.base import unwritable
from autoscaler.model.errors import AutoscalerError, Reason
from autoscaler.rpc.endpoints import make_private_folder

_LOCK_NAME = "controller.lock"
_HOLDER_BYTES = 512
# A POSIX lock suits us because a fork does not inherit it. It cannot tell one process's pools apart, so this does.
_held: dict[tuple[int, Path], str] = {}
_held_guard = threading.Lock()


class FolderLock:
    """Holds a state folder until `close`. Raises an error with the reason STATE_IN_USE if another pool has it."""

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
            with suppress(OSError):  # Restore the content, so that a refused start changes nothing.
                os.pwrite(self._descriptor, self._found, 0)
                os.ftruncate(self._descriptor, len(self._found))
            os.close(self._descriptor)
            del _held[self._key]


def _lock(folder: Path, holder: str) -> tuple[int, bytes]:
    """Locks the file and writes `holder` to it. Returns its descriptor and its previous content."""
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

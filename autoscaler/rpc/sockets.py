"""Private folders, and the Unix sockets in them."""

from __future__ import annotations

import hashlib
import os
import socket
import stat
from pathlib import Path

from autoscaler.model.errors import InvalidInput

LONGEST_SOCKET_PATH = 100


def make_private_folder(folder: Path) -> None:
    """Whoever can reach a socket in it can run commands, so only its owner may open it."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = folder.stat()
        if found.st_uid != os.geteuid():
            raise InvalidInput(f"{folder} belongs to another user; choose a folder of your own")
        if found.st_mode & 0o077:
            folder.chmod(stat.S_IMODE(found.st_mode) & ~0o077)
    except OSError as error:
        raise InvalidInput(f"cannot use the folder {folder}: {error.strerror}") from None


def socket_address(folder: Path, name: str) -> str:
    """In `folder` where that is possible; else at a private place that follows from it."""
    path = str(folder.resolve() / name)
    # The kernel limits a socket's path, and gRPC reads its address as a URI.
    if len(path) > LONGEST_SOCKET_PATH or not path.isascii() or set(path) & set("%?# "):
        short = Path(f"/tmp/autoscaler-sockets-{os.geteuid()}")
        if short.is_symlink():
            raise InvalidInput(f"{short} is a symbolic link; remove it")
        make_private_folder(short)
        path = str(short / f"{hashlib.blake2b(os.fsencode(path), digest_size=12).hexdigest()}.sock")
    return f"unix:{path}"


def has_listener(path: Path) -> bool:
    """Also if it is paused: the kernel takes its connections, until its queue is full."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return True

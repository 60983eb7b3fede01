"""Writes small files that hold secrets, and helps to restore files that are deleted while in use."""

from __future__ import annotations

import os
import time
from pathlib import Path


def write_private(path: Path, content: bytes) -> None:
    """Writes a file, and waits until it is on disk. If it is new, only its owner can read it."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def file_id(file: Path | str | int) -> tuple[int, int] | None:
    """Returns the device and inode of a path or a descriptor, or None if the path leads to nothing.

    An inode is not reused while it is open or bound, so this shows whether a path still leads to such a file.
    """
    try:
        found = os.stat(file)
    except OSError:
        return None
    return found.st_dev, found.st_ino


def let_deletion_finish() -> None:
    """Pauses before a deleted file is made again, since `rm -r` fails if a file appears in a folder that it empties."""
    time.sleep(0.15)

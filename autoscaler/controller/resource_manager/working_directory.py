"""The working directory in which a pool was started, which its manager passes on to workers."""

from __future__ import annotations

import os
from contextlib import suppress

from autoscaler._util.files import file_id
from autoscaler.model.errors import InvalidInput


class WorkingDirectory:
    """It means whichever folder is at the original path, or else the last one that was, wherever that is now."""

    def __init__(self) -> None:
        try:
            self.path = os.getcwd()
        except FileNotFoundError:
            raise InvalidInput("the working directory has been deleted; change to one that exists") from None
        self.descriptor: int | None = None
        self._hold()
        self._id = file_id(self.path)

    def entrance(self) -> str | None:
        """Returns the folder's path, or None if it has none, when only `descriptor` leads to it."""
        if os.path.isdir(self.path):
            return self.path
        moved = os.path.realpath(f"/proc/self/fd/{self.descriptor}")
        return moved if self.descriptor is not None and file_id(moved) == file_id(self.descriptor) else None

    def check(self) -> str:
        """Returns a notice if the folder has gone or been replaced since the last call, and otherwise ""."""
        known, self._id = self._id, file_id(self.path)
        if self._id == known:
            return ""
        if self._id is None:
            return (
                f"the working directory {self.path} was deleted or moved; "
                "workers still start in that folder, until there is another at its path"
            )
        self._hold()
        return f"the working directory {self.path} was replaced; workers that start from now on use the new folder"

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _hold(self) -> None:
        with suppress(OSError):
            descriptor = os.open(self.path, getattr(os, "O_PATH", os.O_RDONLY))
            self.close()
            self.descriptor = descriptor

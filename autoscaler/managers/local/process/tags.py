"""Marks that a container's processes inherit, so that they can be told apart wherever they end up."""

from __future__ import annotations

import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

# Linux has not enforced RLIMIT_LOCKS since 2.4, so its soft limit is free to carry a number. Unlike a
# variable, it survives `env -i` and programs that overwrite their environment to set their title.
_RLIMIT_LOCKS = 10
_SERIALS = 1 << 24
_TOKEN_BITS = 38


class ProcessTags:
    """One manager's marks. A container's serial is its number within that manager."""

    def __init__(self, token: str) -> None:
        # A nested pool's manager adds a variable of its own, and passes this one on.
        self.variable = f"_AUTOSCALER_OWNER_{token}"
        self._prefix = int(token, 16) % (1 << _TOKEN_BITS) | (1 << _TOKEN_BITS)

    @contextmanager
    def tagging(self, serial: int) -> Iterator[None]:
        """Give the resource-limit mark to the processes started within."""
        soft, hard = resource.getrlimit(_RLIMIT_LOCKS)
        with suppress(ValueError):  # A hard limit leaves only the other marks.
            resource.setrlimit(_RLIMIT_LOCKS, (self._prefix * _SERIALS + serial % _SERIALS, hard))
        try:
            yield
        finally:
            resource.setrlimit(_RLIMIT_LOCKS, (soft, hard))

    def serial_from_rlimit(self, pid: int, latest_serial: int = _SERIALS - 1) -> int | None:
        """The serial in a process's resource limit. It wraps, so it is read as the latest that fits."""
        if sys.platform == "linux":
            with suppress(OSError):
                prefix, remainder = divmod(resource.prlimit(pid, _RLIMIT_LOCKS)[0], _SERIALS)
                if prefix == self._prefix:
                    return latest_serial - (latest_serial - remainder) % _SERIALS
        return None

    def serial_from_environment(self, pid: int) -> int | None:
        """The serial in a process's environment."""
        try:
            return int(psutil.Process(pid).environ()[self.variable])
        except (psutil.Error, OSError, KeyError, ValueError):
            return None

"""Tags that a container's processes inherit, which identify them even after they change parent or session."""

from __future__ import annotations

import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from autoscaler.managers.local.process.processes import threads

# Linux has not enforced RLIMIT_LOCKS since 2.4, so its soft limit is free to carry a number. Unlike a
# variable, it survives `env -i` and programs that overwrite their environment to set their title.
_RLIMIT_LOCKS = 10
_SERIALS = 1 << 24
_TOKEN_BITS = 38


class ProcessTags:
    """One manager's two tags: an environment variable and a resource limit. Each holds a container's serial number."""

    def __init__(self, token: str) -> None:
        # A nested pool's manager adds a variable of its own, and passes this one on.
        self.variable = f"_AUTOSCALER_OWNER_{token}"
        self._prefix = int(token, 16) % (1 << _TOKEN_BITS) | (1 << _TOKEN_BITS)

    @contextmanager
    def tagging(self, serial: int) -> Iterator[None]:
        """Gives the resource-limit tag to the processes that are started inside the block."""
        soft, hard = resource.getrlimit(_RLIMIT_LOCKS)
        with suppress(ValueError):  # If the hard limit forbids this, only the environment tag is left.
            resource.setrlimit(_RLIMIT_LOCKS, (self._prefix * _SERIALS + serial % _SERIALS, hard))
        try:
            yield
        finally:
            resource.setrlimit(_RLIMIT_LOCKS, (soft, hard))

    def serial_from_rlimit(self, pid: int, latest_serial: int = _SERIALS - 1) -> int | None:
        """Returns the serial in a process's resource limit. It wraps around, so the newest that fits is returned."""
        if sys.platform == "linux":
            with suppress(OSError):
                prefix, remainder = divmod(resource.prlimit(pid, _RLIMIT_LOCKS)[0], _SERIALS)
                if prefix == self._prefix:
                    return latest_serial - (latest_serial - remainder) % _SERIALS
        return None

    def serial_from_environment(self, pid: int) -> int | None:
        """Returns the serial in a process's environment, or None if it is absent or unreadable."""
        for thread in threads(pid):
            with suppress(psutil.Error, OSError):
                if (process := psutil.Process(thread)).status() == psutil.STATUS_ZOMBIE:
                    continue
                with suppress(psutil.Error, OSError, KeyError, ValueError):
                    return int(process.environ()[self.variable])
                break
        return None

"""One container's memory limit, however it is enforced."""

from __future__ import annotations

import resource
from abc import ABC, abstractmethod

from autoscaler.managers.local.memory.kernel_files import MIB


class Limit(ABC):
    """Tracks one container's peak memory, and whether it has run out."""

    join_file: str | None = None
    """The cgroup file to which the main process must write "0" before it runs the command."""
    oom_event_fd: int | None = None
    """A descriptor that becomes readable when an OOM kill may be imminent."""

    def __init__(self, memory_mb: int) -> None:
        self.memory_mb = memory_mb
        self.oom_reason = ""
        """Why the container is out of memory; empty until it is."""
        self._peak = 0
        self._mapped_files = 0

    @property
    def peak_mb(self) -> int:
        return -(-self._peak // MIB)

    def resize(self, memory_mb: int) -> None:
        """Changes the limit of a running container. If that holds more, the next sample finds it out of memory."""
        self.memory_mb = memory_mb

    @abstractmethod
    def sample(self) -> None:
        """Updates the peak and `oom_reason`."""

    @abstractmethod
    def final_sample(self, usage: resource.struct_rusage, largest_process: int) -> None:
        """Updates the peak and `oom_reason` after every process has exited.

        `largest_process` is the peak resident size of the largest process, in bytes, or 0 if that is unknown.
        """

    @abstractmethod
    def rules_out_oom(self) -> bool:
        """Whether a SIGKILL is known not to have come from the kernel's OOM killer."""

    def kill(self) -> bool:
        """Kills the processes in the limit's cgroup, which tracking may miss. Returns whether there were any."""
        return False

    def release(self) -> bool:
        """Frees the limit's cgroup and descriptor, if it has any. Returns False if it must be called again later."""
        return True

    def _check_peak(self) -> None:
        if self._peak > self.memory_mb * MIB:
            self.oom_reason = f"used {self.peak_mb} MiB of memory; the limit was {self.memory_mb} MiB"

"""One container's memory limit, however it is enforced."""

from __future__ import annotations

import resource
from abc import ABC, abstractmethod

from autoscaler.managers.local.memory.kernel_files import MIB


class Limit(ABC):
    join_file: str | None = None
    """Where the main process must write "0" before it runs the command."""
    oom_event_fd: int | None = None
    """A descriptor that becomes readable when a breach may be near."""

    def __init__(self, memory_mb: int) -> None:
        self.memory_mb = memory_mb
        self.oom_reason = ""
        """Why the container is out of memory, once it is."""
        self._peak = 0
        self._mapped_files = 0

    @property
    def peak_mb(self) -> int:
        return -(-self._peak // MIB)

    @abstractmethod
    def sample(self) -> None:
        """Bring the peak and `breach` up to date."""

    @abstractmethod
    def final_sample(self, usage: resource.struct_rusage, largest_process: int) -> None:
        """The same, once every process has gone. `largest_process` is a peak resident size, or 0."""

    @abstractmethod
    def rules_out_oom(self) -> bool:
        """Whether a SIGKILL is known not to have come from the kernel's OOM killer."""

    def kill(self) -> bool:
        """Kill any process that only the limit knows of, and say whether there was one."""
        return False

    def release(self) -> bool:
        """Give back what the limit holds. False if it must be tried again."""
        return True

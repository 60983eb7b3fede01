"""What the manager needs to know about processes, whichever system it runs on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import NamedTuple


class ResidentMemory(NamedTuple):
    """One process's memory, in bytes."""

    held: int = 0
    """What the system cannot simply drop."""
    mapped_files: int = 0


class Processes(ABC):
    """Keeps track of each container's processes, by the container's serial."""

    @abstractmethod
    def starting(self, serial: int) -> AbstractContextManager[None]:
        """Surrounds the start of a main process."""

    @abstractmethod
    def started(self, serial: int, pid: int) -> None: ...

    @abstractmethod
    def ignore(self, pid: int) -> None:
        """Note a child of ours that belongs to no container."""

    @abstractmethod
    def reaped(self, pid: int) -> None: ...

    @abstractmethod
    def refresh(self) -> None:
        """Look for new processes, before `members` or `kill`."""

    @abstractmethod
    def members(self, serial: int) -> list[int]: ...

    @abstractmethod
    def kill(self, serial: int) -> bool:
        """Send SIGKILL, and say whether anything was left. Repeat until nothing is."""

    @abstractmethod
    def forget(self, serial: int) -> None: ...

    @abstractmethod
    def resident(self, pid: int) -> ResidentMemory:
        """Cheap, and counts shared pages in full. Zero for a process that has gone."""

    @abstractmethod
    def proportional_size(self, pid: int) -> int:
        """Held memory, with shared pages divided among their sharers. Costly."""

    @abstractmethod
    def own_peak(self) -> int:
        """No less than the most that this manager has had resident."""

    @abstractmethod
    def oom_kills(self) -> int | None:
        """How many processes the whole system has killed for memory, if it says."""

    @abstractmethod
    def close(self) -> None: ...

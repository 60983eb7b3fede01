"""Memory limits that the kernel enforces, with a cgroup for each container."""

from __future__ import annotations

import os
import resource
import sys
from abc import abstractmethod
from contextlib import suppress
from typing import NamedTuple

import psutil

from autoscaler.managers.local.memory import cgroup_tree
from autoscaler.managers.local.memory.kernel_files import MIB, number, read, write
from autoscaler.managers.local.memory.limit import Limit

_BLOCK = 512


class _MemoryStat(NamedTuple):
    held: int
    cache: int
    mapped_files: int


class CgroupLimit(Limit):
    """A limit backed by one cgroup. Subclasses supply the file names of cgroup v1 and v2."""

    def __init__(self, folder: str, memory_mb: int) -> None:
        super().__init__(memory_mb)
        self._folder = folder
        self._most_cache = 0
        self._is_applied = True
        os.mkdir(folder)
        try:
            self._configure(memory_mb * MIB)
        except OSError:
            self.release()
            raise

    def resize(self, memory_mb: int) -> None:
        if memory_mb != self.memory_mb:
            self.memory_mb = memory_mb
            self._apply()

    def _apply(self) -> None:
        self._is_applied = False
        with suppress(OSError):  # cgroup v1 refuses a limit below what is in use. Each sample then tries again.
            self._write_limit(self.memory_mb * MIB)
            self._is_applied = True

    def sample(self) -> None:
        if self._oom_killed():
            self.oom_reason = f"the kernel killed a process for lack of memory; the limit was {self.memory_mb} MiB"
        stat = self._memory_stat()
        self._peak = max(self._peak, stat.held)
        self._most_cache = max(self._most_cache, stat.cache)
        self._mapped_files = max(self._mapped_files, stat.mapped_files)
        if not self._is_applied and not self.oom_reason:
            self._check_peak()
            self._apply()

    def final_sample(self, usage: resource.struct_rusage, largest_process: int) -> None:
        self.sample()
        kernel_peak = self._high_water_mark()
        ceiling = kernel_peak or self.memory_mb * MIB
        if self.oom_reason:
            self._peak = ceiling
            return
        # The kernel's high-water mark misses no spike, but includes page cache. Subtracting the most cache that there
        # can have been gives a lower bound. So do the samples and the largest process; take the highest.
        cache = max(self._most_cache, (usage.ru_inblock + usage.ru_oublock) * _BLOCK)
        self._peak = min(ceiling, max(self._peak, kernel_peak - cache, largest_process - self._mapped_files))

    def rules_out_oom(self) -> bool:
        return not self.oom_reason

    def kill(self) -> bool:
        processes = []
        for pid in cgroup_tree.members(self._folder):
            with suppress(psutil.Error):
                processes.append(psutil.Process(pid))
        # List the members again after capturing their identities, in case a pid has just been reused.
        members = set(cgroup_tree.members(self._folder)) if processes else set()
        for process in processes:
            if process.pid in members:
                with suppress(psutil.Error):
                    process.kill()
        return bool(members)

    def release(self) -> bool:
        if self.oom_event_fd is not None:
            os.close(self.oom_event_fd)
            self.oom_event_fd = None
        return cgroup_tree.remove(self._folder)

    def _read(self, name: str) -> bytes:
        return read(f"{self._folder}/{name}")

    def _write(self, name: str, value: object) -> None:
        write(f"{self._folder}/{name}", value)

    @abstractmethod
    def _configure(self, limit: int) -> None: ...

    @abstractmethod
    def _write_limit(self, limit: int) -> None: ...

    @abstractmethod
    def _oom_killed(self) -> bool: ...

    @abstractmethod
    def _memory_stat(self) -> _MemoryStat: ...

    @abstractmethod
    def _high_water_mark(self) -> int:
        """Returns the cgroup's peak usage in bytes, including page cache, or 0 if the kernel does not record it."""


class CgroupV1Limit(CgroupLimit):
    def _configure(self, limit: int) -> None:
        # Unlike `cgroup.procs`, `tasks` lets a thread move itself without waiting for an RCU grace period.
        self.join_file = f"{self._folder}/tasks"
        self._write("memory.limit_in_bytes", limit)
        try:
            self._write("memory.memsw.limit_in_bytes", limit)
        except OSError:  # Swap is not accounted.
            self._write("memory.swappiness", 0)
        if sys.platform == "linux":
            self.oom_event_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        control = os.open(f"{self._folder}/memory.oom_control", os.O_RDONLY)
        try:
            self._write("cgroup.event_control", f"{self.oom_event_fd} {control}")
        except OSError:  # Real-time kernels have no OOM events, so there the periodic samples detect the kill.
            pass
        finally:
            os.close(control)

    def _write_limit(self, limit: int) -> None:
        # The limit on memory may never exceed that on memory and swap, so the direction decides the order.
        names = ["memory.limit_in_bytes", "memory.memsw.limit_in_bytes"]
        for name in reversed(names) if limit > int(self._read(names[0])) else names:
            with suppress(FileNotFoundError):  # Swap is not accounted.
                self._write(name, limit)

    def _oom_killed(self) -> bool:
        return number(self._read("memory.oom_control"), b"oom_kill ") > 0

    def _memory_stat(self) -> _MemoryStat:
        stat = self._read("memory.stat")
        shared = number(stat, b"total_shmem ", 0)
        cache = number(stat, b"total_cache ") - shared
        with suppress(OSError):  # Mostly cached inodes and folder entries.
            cache += int(self._read("memory.kmem.usage_in_bytes"))
        return _MemoryStat(number(stat, b"total_rss ") + shared, cache, number(stat, b"total_mapped_file "))

    def _high_water_mark(self) -> int:
        return int(self._read("memory.max_usage_in_bytes"))


class CgroupV2Limit(CgroupLimit):
    def _configure(self, limit: int) -> None:
        self.join_file = f"{self._folder}/cgroup.procs"
        self._write_limit(limit)
        self._write("memory.oom.group", 1)
        with suppress(FileNotFoundError):  # Swap is not accounted.
            self._write("memory.swap.max", 0)

    def _write_limit(self, limit: int) -> None:
        self._write("memory.max", limit)

    def _oom_killed(self) -> bool:
        if not number(self._read("memory.events"), b"oom_kill "):
            return False
        # `memory.events` also counts kills in a nested pool's cgroups, which that pool handles itself.
        try:
            own = self._read("memory.events.local")
        except FileNotFoundError:
            return True
        return number(own, b"oom_kill ") > 0 or number(own, b"oom ") > 0

    def _memory_stat(self) -> _MemoryStat:
        stat = self._read("memory.stat")
        shared = number(stat, b"shmem ")
        cache = number(stat, b"file ") - shared + number(stat, b"slab_reclaimable ", 0)
        return _MemoryStat(number(stat, b"anon ") + shared, cache, number(stat, b"file_mapped "))

    def _high_water_mark(self) -> int:
        try:
            return int(self._read("memory.peak"))
        except FileNotFoundError:  # Before Linux 5.19.
            return 0

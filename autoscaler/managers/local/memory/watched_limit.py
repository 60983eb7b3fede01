"""Memory limits that the manager enforces, by adding up each container's resident memory as YARN does."""

from __future__ import annotations

import resource
import time

from autoscaler.managers.local.memory.kernel_files import MIB
from autoscaler.managers.local.memory.limit import Limit
from autoscaler.managers.local.process.processes import Processes

# Dividing up shared pages walks page tables, so it gets at most this share of the time unless memory grows.
_SHARE_COUNTING_BUDGET = 0.01


class WatchedLimit(Limit):
    def __init__(self, processes: Processes, serial: int, memory_mb: int) -> None:
        super().__init__(memory_mb)
        self._processes = processes
        self._serial = serial
        self._oom_kills_before = processes.oom_kills()
        self._last_count = 0
        self._sum_at_last_count = 0
        self._next_count_at = 0.0

    def sample(self) -> None:
        members = self._processes.members(self._serial)
        sizes = [self._processes.resident(pid) for pid in members]
        self._mapped_files = max([self._mapped_files, *(size.mapped_files for size in sizes)])
        self._peak = max([self._peak, *(size.held for size in sizes)])
        if (total := sum(size.held for size in sizes)) > self._peak:
            self._count_shares(members, total)
        else:
            self._last_count = self._sum_at_last_count = 0
        if self._peak > self.memory_mb * MIB:
            self.breach = f"used {self.peak_mb} MiB of memory; the limit was {self.memory_mb} MiB"

    def conclude(self, usage: resource.struct_rusage, largest_process: int) -> None:
        self._peak = max(self._peak, largest_process - self._mapped_files)

    def rules_out_oom(self) -> bool:
        return self._oom_kills_before is not None and self._processes.oom_kills() == self._oom_kills_before

    def _count_shares(self, members: list[int], total: int) -> None:
        """Plain sizes count the pages shared by a fork twice, so their sum alone proves nothing."""
        grew = total > self._sum_at_last_count + MIB
        if not grew and self._last_count <= self._peak and time.monotonic() < self._next_count_at:
            return
        began = time.thread_time()
        count = sum(self._processes.share(pid) for pid in members)
        self._next_count_at = time.monotonic() + (time.thread_time() - began) / _SHARE_COUNTING_BUDGET
        # A vfork, or an exit in mid-count, inflates one count. Believe what two in a row agree on.
        self._peak = max(self._peak, min(count, self._last_count))
        self._last_count, self._sum_at_last_count = count, total

"""Memory limits that the manager enforces, by adding up each container's resident memory as YARN does."""

from __future__ import annotations

import asyncio
import resource
import time
from collections import OrderedDict
from collections.abc import Callable

from autoscaler.managers.local.memory.kernel_files import MIB
from autoscaler.managers.local.memory.limit import Limit
from autoscaler.managers.local.process.processes import Processes

# Most workers that outgrow their limit do so as they start, so the young get more of the time.
_YOUTH = 5.0
_YOUNG_BUDGET = 0.10
_OLD_BUDGET = 0.03
# Dividing up shared pages walks page tables, so it gets at most this share of the time unless memory grows.
_SHARE_COUNTING_BUDGET = 0.01


class _Lane:
    def __init__(self, seconds_per_tick: float) -> None:
        self.samples: OrderedDict[int, Callable[[], None]] = OrderedDict()
        self._allowance = seconds_per_tick
        self._credit = 0.0

    def run(self) -> None:
        self._credit = min(self._credit, 0.0) + self._allowance
        for _ in range(len(self.samples)):
            if self._credit <= 0 or not self.samples:
                return
            serial, sample = next(iter(self.samples.items()))
            self.samples.move_to_end(serial)
            began = time.thread_time()
            sample()
            self._credit -= time.thread_time() - began


class Sampler:
    def __init__(self, interval: float, prepare: Callable[[], None] | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._interval = interval
        self._prepare = prepare
        self._young = _Lane(interval * _YOUNG_BUDGET)
        self._old = _Lane(interval * _OLD_BUDGET)
        self._births: OrderedDict[int, float] = OrderedDict()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, serial: int, sample: Callable[[], None]) -> None:
        self._young.samples[serial] = sample
        self._births[serial] = self._loop.time()
        if self._timer is None:
            self._timer = self._loop.call_later(self._interval, self._tick)

    def remove(self, serial: int) -> None:
        for entries in (self._young.samples, self._old.samples, self._births):
            entries.pop(serial, None)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _tick(self) -> None:
        if not self._young.samples and not self._old.samples:
            self._timer = None
            return
        self._timer = self._loop.call_later(self._interval, self._tick)
        while self._births and next(iter(self._births.values())) < self._loop.time() - _YOUTH:
            serial, _ = self._births.popitem(last=False)
            self._old.samples[serial] = self._young.samples.pop(serial)
        if self._prepare:
            self._prepare()
        self._young.run()
        self._old.run()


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

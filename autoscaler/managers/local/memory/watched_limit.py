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

# Shares of one core for sampling. Most workers that exceed their limit do so as they start, so new ones get more.
_NEW_FOR_SECONDS = 5.0
_NEW_BUDGET = 0.10
_OLD_BUDGET = 0.03
# Reading PSS walks page tables, so it gets at most this share of the time, unless the container is growing.
_PSS_BUDGET = 0.01


class _SampleQueue:
    """Samples containers round-robin, within a budget of CPU time per tick."""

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
    """Samples the containers' memory every `interval`, as far as its CPU budget allows. `prepare` runs first."""

    def __init__(self, interval: float, prepare: Callable[[], object] | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._interval = interval
        self._prepare = prepare
        self._new = _SampleQueue(interval * _NEW_BUDGET)
        self._old = _SampleQueue(interval * _OLD_BUDGET)
        self._started_at: OrderedDict[int, float] = OrderedDict()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, serial: int, sample: Callable[[], None]) -> None:
        self._new.samples[serial] = sample
        self._started_at[serial] = self._loop.time()
        if self._timer is None:
            self._timer = self._loop.call_later(self._interval, self._tick)

    def remove(self, serial: int) -> None:
        for entries in (self._new.samples, self._old.samples, self._started_at):
            entries.pop(serial, None)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _tick(self) -> None:
        if not self._new.samples and not self._old.samples:
            self._timer = None
            return
        self._timer = self._loop.call_later(self._interval, self._tick)
        while self._started_at and next(iter(self._started_at.values())) < self._loop.time() - _NEW_FOR_SECONDS:
            serial, _ = self._started_at.popitem(last=False)
            self._old.samples[serial] = self._new.samples.pop(serial)
        if self._prepare:
            self._prepare()
        self._new.run()
        self._old.run()


class WatchedLimit(Limit):
    """A limit that is checked against samples of the container's processes, with no cgroup."""

    def __init__(self, processes: Processes, serial: int, memory_mb: int) -> None:
        super().__init__(memory_mb)
        self._processes = processes
        self._serial = serial
        self._oom_kills_before = processes.oom_kills()
        self._last_pss = 0
        self._rss_at_last_pss = 0
        self._next_pss_at = 0.0

    def sample(self) -> None:
        members = self._processes.members(self._serial)
        sizes = [self._processes.resident(pid) for pid in members]
        self._mapped_files = max([self._mapped_files, *(size.mapped_files for size in sizes)])
        self._peak = max([self._peak, *(size.held for size in sizes)])
        if (rss := sum(size.held for size in sizes)) > self._peak:
            self._sample_pss(members, rss)
        else:
            self._last_pss = self._rss_at_last_pss = 0
        self._check_peak()

    def final_sample(self, usage: resource.struct_rusage, largest_process: int) -> None:
        self._peak = max(self._peak, largest_process - self._mapped_files)

    def rules_out_oom(self) -> bool:
        return self._oom_kills_before is not None and self._processes.oom_kills() == self._oom_kills_before

    def _sample_pss(self, members: list[int], rss: int) -> None:
        """Updates the peak from proportional set sizes, since summed RSS counts pages shared by a fork twice."""
        grew = rss > self._rss_at_last_pss + MIB
        if not grew and self._last_pss <= self._peak and time.monotonic() < self._next_pss_at:
            return
        began = time.thread_time()
        pss = sum(self._processes.proportional_size(pid) for pid in members)
        self._next_pss_at = time.monotonic() + (time.thread_time() - began) / _PSS_BUDGET
        # A vfork, or an exit during the reading, inflates one result, so use the lower of two in a row.
        self._peak = max(self._peak, min(pss, self._last_pss))
        self._last_pss, self._rss_at_last_pss = pss, rss

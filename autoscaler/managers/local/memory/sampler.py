"""Takes turns sampling containers' memory, within a fixed share of one core."""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable

# Most workers that outgrow their limit do so as they start, so the young get more of the time.
_YOUTH = 5.0
_YOUNG_BUDGET = 0.10
_OLD_BUDGET = 0.03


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

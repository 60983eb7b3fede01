"""What one exit costs the core, in a large pool and in a small one."""

from __future__ import annotations

from benchmarks.core_harness import CoreHarness
from benchmarks.results import Result, Series, interleave

SMALL = 100


def run(quick: bool) -> list[Result]:
    rounds, size = (2, 500) if quick else (50, 100_000)
    large = CoreHarness(size)
    # A second crash would back off, so the small pool is made anew for each sample.
    measured, floor = interleave(rounds, large.seconds_per_exit, lambda: CoreHarness(SMALL).seconds_per_exit())
    sides = Series(f"{size:,} containers", measured), Series(f"{SMALL} containers", floor)
    return [Result("One exit in the core", *sides, max_ratio=2)]

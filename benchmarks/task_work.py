"""The tasks that the executor benchmarks run. Workers import this module, so it must stay light."""

from __future__ import annotations

import time
import zlib
from typing import TypeVar

Value = TypeVar("Value")
MIB = 1 << 20


def nothing() -> None:
    pass


def identity(value: Value) -> Value:
    return value


def accumulate(megabytes: int) -> float:
    """Allocates and checksums one MiB after another, keeping them all. Returns the seconds that this took."""
    start, kept = time.perf_counter(), []
    for _ in range(megabytes):
        kept.append(b"x" * MIB)
        zlib.crc32(kept[-1])
    return time.perf_counter() - start


def hold(megabytes: int, seconds: float) -> int:
    block = b"x" * (megabytes * MIB)
    time.sleep(seconds)
    return len(block) // MIB

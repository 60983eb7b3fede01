"""Sizes that the core and the managers must compute alike: the steps of growth, and the heap's share."""

from __future__ import annotations

import math


def next_size_mb(size_mb: int, factor: float) -> int:
    """Returns `size_mb` times `factor`, and at least 1 MiB more."""
    return max(math.ceil(round(size_mb * factor, 6)), size_mb + 1)  # Rounding first keeps 100 x 1.1 at 110.


def grown_size_mb(size_mb: int, needed_mb: int, factor: float, largest_mb: int, increment_mb: int = 1) -> int:
    """Returns the first step from `size_mb` that holds `needed_mb`, or `largest_mb` if that is less."""
    largest_mb -= largest_mb % increment_mb
    while size_mb < min(needed_mb, largest_mb):
        size_mb = next_size_mb(size_mb, factor)
        size_mb = min(size_mb + -size_mb % increment_mb, largest_mb)
    return size_mb


def heap_mb(memory_mb: int, heap_fraction: float) -> int:
    return max(1, int(memory_mb * heap_fraction))


def fill_in_sizes(text: str, memory_mb: int, heap_fraction: float) -> str:
    """Returns `text` with `{memory_mb}` and `{heap_mb}` filled in."""
    return text.replace("{memory_mb}", str(memory_mb)).replace("{heap_mb}", str(heap_mb(memory_mb, heap_fraction)))

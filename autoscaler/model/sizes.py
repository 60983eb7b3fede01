"""The steps by which a container's size rises. A restart and a growth in place take the same ones."""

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

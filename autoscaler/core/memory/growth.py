"""The size that follows an out-of-memory exit."""

from __future__ import annotations

import math
from collections.abc import Iterable


def size_after_oom_mb(size_mb: int, factor: float, cap_mb: int, learnt_sizes_mb: Iterable[int] = ()) -> int:
    """Returns the size for work that outgrew `size_mb`, which is at most `cap_mb`.

    That is `size_mb` times `factor`, or the next of the ascending `learnt_sizes_mb` if that is larger.
    """
    by_factor = math.ceil(round(size_mb * factor, 6))  # Rounding first keeps 100 x 1.1 at 110.
    learnt = next((each for each in learnt_sizes_mb if each > size_mb), 0)
    return min(max(by_factor, size_mb + 1, learnt), cap_mb)

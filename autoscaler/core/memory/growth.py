"""The size that follows an out-of-memory exit."""

from __future__ import annotations

from collections.abc import Iterable

from autoscaler.model.sizes import next_size_mb


def size_after_oom_mb(size_mb: int, factor: float, cap_mb: int, learnt_sizes_mb: Iterable[int] = ()) -> int:
    """Returns the size for work that outgrew `size_mb`, which is at most `cap_mb`.

    That is `size_mb` times `factor`, or the next of the ascending `learnt_sizes_mb` if that is larger.
    """
    learnt = next((each for each in learnt_sizes_mb if each > size_mb), 0)
    return min(max(next_size_mb(size_mb, factor), learnt), cap_mb)

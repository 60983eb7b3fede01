"""Python's garbage collector, in a process that is ours alone. A library leaves its host's settings as they are."""

from __future__ import annotations

import gc

_YOUNG_OBJECTS = 100_000


def collect_garbage_seldom() -> None:
    """By default a batch of containers sets it off hundreds of times, and it walks the whole pool to find nothing."""
    gc.set_threshold(_YOUNG_OBJECTS)

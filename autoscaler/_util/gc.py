"""Python's garbage collector, in a process that is ours alone. A library leaves its host's settings as they are."""

from __future__ import annotations

import gc

_YOUNG_OBJECTS = 100_000
_YOUNG_OBJECTS_AMID_GARBAGE = 700


def collect_garbage_seldom() -> None:
    """By default a batch of containers sets it off hundreds of times, and it walks the whole pool to find nothing."""
    gc.set_threshold(_YOUNG_OBJECTS)
    if _go_back_to_seldom not in gc.callbacks:
        gc.callbacks.append(_go_back_to_seldom)


def expect_garbage() -> None:
    """Brings the next collection forward. The collector counts objects, but a few may hold megabytes."""
    if _go_back_to_seldom in gc.callbacks:
        gc.set_threshold(_YOUNG_OBJECTS_AMID_GARBAGE)


def _go_back_to_seldom(phase: str, details: dict[str, int]) -> None:
    gc.set_threshold(_YOUNG_OBJECTS)

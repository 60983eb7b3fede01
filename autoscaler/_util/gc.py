"""Python's garbage collector, in a process that is ours alone. A library leaves its host's settings as they are."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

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


@contextmanager
def loading_grpc() -> Iterator[None]:
    """What is imported within lasts as long as the process, so the collector need not walk it, now or at the exit."""
    if "grpc" in sys.modules or not gc.isenabled():  # The process is somebody else's, and so is its heap.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()

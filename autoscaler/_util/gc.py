"""Tunes the garbage collector in a process that is ours alone. As a library, we leave the host's settings alone."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_OBJECTS = 100_000
_YOUNG_OBJECTS_AMID_GARBAGE = 700


def collect_garbage_seldom() -> None:
    """Raises the collector's threshold. By default, one batch of containers triggers hundreds of fruitless passes."""
    gc.set_threshold(_YOUNG_OBJECTS)
    if _go_back_to_seldom not in gc.callbacks:
        gc.callbacks.append(_go_back_to_seldom)


def expect_garbage() -> None:
    """Brings the next collection forward. The collector counts objects, but a few of them may hold megabytes."""
    if _go_back_to_seldom in gc.callbacks:
        gc.set_threshold(_YOUNG_OBJECTS_AMID_GARBAGE)


def _go_back_to_seldom(phase: str, details: dict[str, int]) -> None:
    gc.set_threshold(_YOUNG_OBJECTS)


@contextmanager
def loading_grpc() -> Iterator[None]:
    """Freezes what is imported within. It lasts as long as the process, so the collector need never scan it."""
    if "grpc" in sys.modules or not gc.isenabled():  # We are running inside another program: leave its heap alone.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()

"""Makes a short command's imports, and its exit, cheaper."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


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

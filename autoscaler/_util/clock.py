"""Epoch seconds that do not jump, for a deadline that must ignore a step of the wall clock and is also stored."""

import time

_ORIGIN = time.time() - time.monotonic()


def steady_time() -> float:
    """Returns the wall clock's time, less any steps that it has made since this process started."""
    return time.monotonic() + _ORIGIN

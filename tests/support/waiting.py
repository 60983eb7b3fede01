"""Waits on a condition, so that no test depends on how fast the machine is."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TypeVar

# The timeout, in seconds, for any one step of a test.
PATIENCE = float(os.environ.get("TEST_PATIENCE", 30))

Value = TypeVar("Value")


def wait_until(condition: Callable[[], Value | None], timeout: float = PATIENCE) -> Value:
    """Polls the condition, and returns its first true value. Fails the test at the timeout."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value

"""Exponential backoff, for loops and state machines that cannot hand their retries to `tenacity.retry`."""

from __future__ import annotations

from tenacity import RetryCallState, Retrying, wait_exponential


def backoff_delay(attempt: int, first: float, longest: float) -> float:
    """Returns the delay after the `attempt`-th failure, counted from 1: `first`, doubling up to `longest`."""
    state = RetryCallState(Retrying(), None, (), {})
    state.attempt_number = attempt
    return wait_exponential(multiplier=first, max=longest)(state)


class Backoff:
    """Counts consecutive failures, and gives the delay that each one earns."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = first
        self._longest = longest
        self.attempts = 0

    def next_delay(self) -> float:
        """Counts one more failure, and returns the seconds to wait after it."""
        self.attempts += 1
        return backoff_delay(self.attempts, self._first, self._longest)

    def reset(self) -> None:
        self.attempts = 0

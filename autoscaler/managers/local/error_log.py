"""Logs unexpected errors in the steps of a container's life, so that the steps after them still run."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)


class ErrorLog:
    """Logs only the first failure of each step, since some steps repeat many times a second."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._failed_steps: set[str] = set()

    def report(self, step: str, error: Exception) -> None:
        if step not in self._failed_steps:
            self._failed_steps.add(step)
            logger.error("%s: %s failed", self._subject, step, exc_info=error)

    @contextmanager
    def catching(self, step: str) -> Iterator[None]:
        """Reports and suppresses an exception from the block."""
        try:
            yield
        except Exception as error:
            self.report(step, error)


def diagnostics_for(error: BaseException) -> str:
    """Describes an unexpected error in a container's exit. The traceback is in the manager's log."""
    return f"internal error in the manager: {type(error).__name__}: {error}"

"""Catches unexpected errors, so that a bug in one step does not end the task that a container depends on."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

log = logging.getLogger(__name__)


@contextmanager
def catch_errors(on_error: Callable[[BaseException], object]) -> Iterator[None]:
    """Passes an exception from the block to `on_error`, and continues after the block.

    That includes a `CancelledError` from awaiting something else that was cancelled, which would otherwise end this
    task silently. Only the cancellation of this task itself propagates.
    """
    try:
        yield
    except Exception as error:
        on_error(error)
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        on_error(error)


def log_errors(action: str) -> AbstractContextManager[None]:
    """Logs an exception from the block as "Cannot `action`", and continues after the block."""
    return catch_errors(lambda error: log.error("Cannot %s", action, exc_info=error))

"""Starts and ends background asyncio tasks."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

_T = TypeVar("_T")
_log = logging.getLogger(__name__)
# The event loop holds only weak references to its tasks.
_running: set[asyncio.Task[Any]] = set()


def spawn(
    work: Coroutine[Any, Any, _T], name: str, on_error: Callable[[BaseException], object] | None = None
) -> asyncio.Task[_T]:
    """Starts a task that nobody awaits. If it raises, the error is logged at once and passed to `on_error`.

    With plain `create_task`, such an error shows only when the task is garbage-collected.
    """

    def report(task: asyncio.Task[_T]) -> None:
        _running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            _log.error("%s failed", name, exc_info=error)
            if on_error:
                on_error(error)

    task = asyncio.create_task(work, name=name)
    _running.add(task)
    task.add_done_callback(report)
    return task


async def cancel_all(tasks: Iterable[asyncio.Future[Any]]) -> list[Any]:
    """Cancels the tasks, waits for them to end, and returns what each returned or raised."""
    ending = list(tasks)
    for task in ending:
        task.cancel()
    return await asyncio.gather(*ending, return_exceptions=True)

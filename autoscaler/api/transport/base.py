"""What a pool offers, in process or over gRPC. Futures let blocking and asyncio callers share it."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from enum import Enum, auto
from typing import Generic, Protocol, TypeVar

from autoscaler.core.commands import Command, Receipt, WorkerHeartbeat
from autoscaler.model.events import Event
from autoscaler.model.protocol import NodeChange
from autoscaler.model.status import Explanation, OutputLine, PoolStatus

Item = TypeVar("Item")


class Goal(Enum):
    READY = auto()
    DONE = auto()
    ENDED = auto()
    """Like DONE, but a failure is raised only once the other workers have ended too."""


class Feed(Protocol[Item]):
    def next_batch(self) -> Future[Sequence[Item]]:
        """An empty batch is the end."""

    def close(self) -> None: ...


class Transport(Protocol):
    def execute(self, command: Command, request_id: str) -> Future[Sequence[Receipt]]: ...

    def report(self, heartbeat: WorkerHeartbeat, timeout: float | None) -> Future[bool]:
        """True once the container has been chosen to go, or has ended; False at the timeout."""

    def wait(self, goal: Goal, profile: str | None, timeout: float | None) -> Future[bool]:
        """True, or an error. Cancelling the future ends the wait."""

    def status(self, *, workers: bool) -> Future[PoolStatus]: ...

    def explain(self, worker: str) -> Future[Explanation]: ...

    def disrupt(self, worker: str, *, preempt: bool, attempt: int | None = None) -> Future[None]: ...

    def change_node(self, change: NodeChange) -> Future[None]:
        """Done once the pool has seen the change."""

    def audit(self) -> Future[Sequence[str]]: ...

    def events(self, after: int, *, follow: bool) -> Feed[Event]: ...

    def logs(self, worker: str, *, follow: bool) -> Feed[OutputLine]: ...


def in_thread(work: Callable[[], Item]) -> Future[Item]:
    """A thread for each call: long waits must neither use up a shared executor nor hold up the program's exit."""
    future: Future[Item] = Future()
    threading.Thread(target=_run_into, args=(future, work), name="autoscaler-call", daemon=True).start()
    return future


def _run_into(future: Future[Item], work: Callable[[], Item]) -> None:
    try:
        result = work()
    except BaseException as error:
        if future.set_running_or_notify_cancel():
            future.set_exception(error)
    else:
        if future.set_running_or_notify_cancel():
            future.set_result(result)


class BlockingFeed(Generic[Item]):
    """A feed over an iterator of batches that blocks until it is cancelled. One thread does all the iterating."""

    def __init__(self, batches: Iterator[Sequence[Item]], cancel: Callable[[], None]) -> None:
        self._batches = filter(None, batches)
        self._cancel = cancel
        self._requests: queue.SimpleQueue[Future[Sequence[Item]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def next_batch(self) -> Future[Sequence[Item]]:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="autoscaler-feed", daemon=True)
            self._thread.start()
        future: Future[Sequence[Item]] = Future()
        self._requests.put(future)
        return future

    def close(self) -> None:
        self._cancel()
        self._requests.put(None)

    def _serve(self) -> None:
        while future := self._requests.get():
            _run_into(future, lambda: next(self._batches, ()))

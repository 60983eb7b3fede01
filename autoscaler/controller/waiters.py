"""Callers that wait for a condition on the controller's state, or for a worker's dismissal."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from autoscaler.core.state.ledger import Ledger, Worker
from autoscaler.core.state.timers import Timers
from autoscaler.model.errors import Refused

Result = TypeVar("Result")


@dataclass(slots=True)
class Waiter(Generic[Result]):
    """A caller's query, which is evaluated after every step until its result is not None."""

    ask: Callable[[float], Result | None]
    future: Future[Result]
    deadline: float = math.inf
    give_up: Callable[[float], Result] | None = None

    def poll(self, now: float) -> bool:
        """Evaluates the query, and returns whether the future is now resolved or cancelled."""
        if self.future.cancelled():
            return True
        try:
            answer: object = self.ask(now)
            if answer is None and self.give_up and now >= self.deadline:
                answer = self.give_up(now)
        except Exception as error:  # The error goes to the caller, and must not end the loop.
            answer = error
        if answer is not None:
            resolve_future(self.future, answer)
        return answer is not None


@dataclass(frozen=True, slots=True, eq=False)
class _DismissalWait:
    worker: str
    container_id: int
    future: Future[bool]


class DismissalWaiters:
    """Heartbeats that wait for their worker's dismissal. A step checks only those whose worker has changed."""

    def __init__(self) -> None:
        self._waits: dict[str, list[_DismissalWait]] = {}
        self.timeouts: Timers[_DismissalWait] = Timers()

    def add(self, ledger: Ledger, name: str, attempt: int | None, future: Future[bool], until: float) -> None:
        """Resolves `future` to True when the attempt is dismissed or has ended, or to False at the time `until`."""
        try:
            worker = ledger.worker(name)
        except Refused:  # The worker's profile was removed in the step that took the heartbeat.
            resolve_future(future, True)
            return
        container = worker.reporting(attempt)
        wait = _DismissalWait(worker.name, container.id if container else 0, future)
        self._waits.setdefault(worker.name, []).append(wait)
        self.timeouts.set(wait, until)
        self._resolve_dismissed(ledger, worker.name)

    def advance(self, ledger: Ledger, changed: Iterable[Worker], now: float) -> None:
        if self._waits:
            for worker in changed:
                self._resolve_dismissed(ledger, worker.name)
        for wait in self.timeouts.pop_due(now):
            self._resolve(wait, False)

    def abandon(self, error: Exception) -> None:
        """Fails every wait with `error`."""
        for wait in [wait for waits in self._waits.values() for wait in waits]:
            self._resolve(wait, error)

    def _resolve_dismissed(self, ledger: Ledger, name: str) -> None:
        for wait in list(self._waits.get(name, ())):
            worker = ledger.owners.get(wait.container_id)
            staying = worker and worker.hired and not worker.holding(wait.container_id).stop_reason
            if not staying or wait.future.cancelled():
                self._resolve(wait, True)

    def _resolve(self, wait: _DismissalWait, answer: bool | Exception) -> None:
        self.timeouts.set(wait, None)
        self._waits[wait.worker].remove(wait)
        if not self._waits[wait.worker]:
            del self._waits[wait.worker]
        resolve_future(wait.future, answer)


def resolve_future(future: Future[Any], answer: object) -> None:
    """Sets the future's result, or its exception if `answer` is one."""
    with suppress(InvalidStateError):  # The caller has cancelled the future.
        if isinstance(answer, Exception):
            future.set_exception(answer)
        else:
            future.set_result(answer)

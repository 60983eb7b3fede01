"""The thread that owns a controller. Every other thread talks to it through futures."""

from __future__ import annotations

import logging
import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from autoscaler.controller.controller import Call, Controller, EffectSink, Input, Replies
from autoscaler.controller.health.probes import Prober
from autoscaler.controller.health.worker_endpoint import WorkerReports
from autoscaler.controller.resource_manager.threads import ManagerConnection
from autoscaler.controller.waiters import Dismissals, Waiter, resolve_future
from autoscaler.core.commands import Receipt, WorkerHeartbeat
from autoscaler.core.state.effects import Effects
from autoscaler.model.errors import AutoscalerError, Reason, Refused
from autoscaler.model.events import Event, EventKind

Result = TypeVar("Result")

log = logging.getLogger("autoscaler")

_WARNINGS = {EventKind.FAILED, EventKind.NODE_AVOIDED, EventKind.NOTICE, EventKind.HOLDING}
_LINES_IN_A_BURST = 200
_LONGEST_SLEEP = 3600.0


@dataclass(slots=True)
class _PendingCall:
    call: Call
    future: Future[Any]
    patience: float | None = None
    """For a report whose answer is whether its worker is to go: how long to wait for that."""


class _Close:
    pass


class _Clock:
    """Wall time, since deadlines outlive the process; but it keeps going forward if the wall clock is set back."""

    def __init__(self) -> None:
        self._offset = -math.inf

    def now(self) -> float:
        wall, monotonic = time.time(), time.monotonic()
        self._offset = max(self._offset, wall - monotonic)
        return monotonic + self._offset


class Loop:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._inbox: queue.SimpleQueue[Input | _PendingCall | Waiter[Any] | _Close] = queue.SimpleQueue()
        self._questions: list[Waiter[Any]] = []
        self._orders: list[_PendingCall] = []
        self._dismissals = Dismissals()
        self._clock = _Clock()
        self._thread: threading.Thread | None = None
        self._after_life = threading.RLock()
        self.ended = False

    def start(self, sink: EffectSink) -> None:
        self._thread = threading.Thread(target=self._run, args=(sink,), name="autoscaler-loop", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._inbox.put(_Close())
        if self._thread:
            self._thread.join()

    def tell(self, item: Input) -> None:
        self._post(item)

    def execute(self, call: Call) -> Future[Sequence[Receipt]]:
        order = _PendingCall(call, Future())
        self._post(order)
        return order.future

    def report(self, report: WorkerHeartbeat, timeout: float | None) -> Future[bool]:
        """True once the container has been chosen to go, or has ended; False at the timeout."""
        order = _PendingCall(Call(report), Future(), math.inf if timeout is None else timeout)
        self._post(order)
        return order.future

    def ask(
        self,
        ask: Callable[[float], Result | None],
        timeout: float | None = None,
        give_up: Callable[[float], Result] | None = None,
    ) -> Future[Result]:
        """The first answer that is not None, or at the timeout that of `give_up`. Both are given the time."""
        deadline = math.inf if timeout is None else self._clock.now() + timeout
        question = Waiter(ask, Future(), deadline, give_up)
        self._post(question)
        return question.future

    def _post(self, item: Input | _PendingCall | Waiter[Any]) -> None:
        self._inbox.put(item)
        if self.ended:
            self._drain_after_exit()

    def _run(self, sink: EffectSink) -> None:
        try:
            deadline: float | None = None
            closing = False
            while not closing:
                inputs, closing = self._sort(self._receive(deadline))
                deadline = self._step(inputs, sink)
        except Exception as error:
            log.exception("The controller failed")
            self._controller.workforce.fault = AutoscalerError(f"the controller failed: {error!r}")
        finally:
            self.ended = True
            self._drain_after_exit()

    def _receive(self, deadline: float | None) -> list[Any]:
        earliest = min((question.deadline for question in self._questions), default=math.inf)
        earliest = min(each for each in (earliest, deadline, self._dismissals.timeouts.earliest()) if each is not None)
        try:
            first = self._inbox.get(timeout=min(max(0, earliest - self._clock.now()), _LONGEST_SLEEP))
        except queue.Empty:
            return []
        return [first, *self._waiting()]

    def _waiting(self) -> list[Any]:
        return [self._inbox.get_nowait() for _ in range(self._inbox.qsize())]

    def _sort(self, items: list[Any]) -> tuple[list[Input], bool]:
        inputs: list[Input] = []
        for item in items:
            if isinstance(item, Waiter):
                self._questions.append(item)
            elif isinstance(item, _PendingCall):
                self._orders.append(item)
                inputs.append(item.call)
            elif not isinstance(item, _Close):
                inputs.append(item)
        return inputs, any(isinstance(item, _Close) for item in items)

    def _step(self, inputs: list[Input], sink: EffectSink) -> float | None:
        now = self._clock.now()
        was_failing = self._controller.store_failure
        outcome = self._controller.run_step(inputs, now, self._reply, sink)
        ledger = self._controller.workforce.ledger
        self._dismissals.advance(ledger, outcome.effects.changed_workers if outcome.effects else (), now)
        self._questions = [question for question in self._questions if not question.poll(now)]
        if outcome.effects:
            _log(outcome.effects.events)
        elif not was_failing:
            log.error("%s", self._controller.store_failure)
        return outcome.next_deadline

    def _reply(self, replies: Replies, now: float) -> None:
        orders, self._orders = self._orders, []
        ledger = self._controller.workforce.ledger
        for order in orders:
            reply, command = replies[order.call], order.call.command
            if order.patience is not None and isinstance(command, WorkerHeartbeat) and not isinstance(reply, Exception):
                self._dismissals.add(ledger, command.worker, command.attempt, order.future, now + order.patience)
            else:
                resolve_future(order.future, reply)

    def _drain_after_exit(self) -> None:
        """The last state can still be read, but nothing will change it."""
        with self._after_life:
            self._sort(self._waiting())
            orders, questions, self._orders, self._questions = self._orders, self._questions, [], []
            unanswered = [each.future for each in questions if not each.poll(self._clock.now())]
            for future in (*(order.future for order in orders), *unanswered):
                resolve_future(future, self._why_ended())
            self._dismissals.abandon(self._why_ended())

    def _why_ended(self) -> AutoscalerError:
        workforce = self._controller.workforce
        if workforce.fault:
            return AutoscalerError(str(workforce.fault), workforce.fault.reason)
        if workforce.stopping:
            return Refused("the pool has been stopped", Reason.POOL_STOPPED)
        return AutoscalerError("the controller has shut down, and left its workers running", Reason.UNAVAILABLE)


def _log(events: Sequence[Event]) -> None:
    """A line costs as much as the rest of a container's start, so the bulk of a burst is only counted."""
    informs, debugs = log.isEnabledFor(logging.INFO), log.isEnabledFor(logging.DEBUG)
    counted: Counter[str] = Counter()
    for position, event in enumerate(events):
        if event.kind in _WARNINGS:
            log.warning("%s", event.message)
        elif event.worker and position >= _LINES_IN_A_BURST and not debugs:
            counted[event.kind] += 1
        elif informs:
            log.info("%s", event.message)
    if counted:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in counted.items())
        log.info("More events of workers, which the debug level would list: %s", counts)


@dataclass(frozen=True)
class Dispatch:
    courier: ManagerConnection
    prober: Prober
    reports: WorkerReports

    def submit(self, effects: Effects) -> None:
        self.courier.submit(self.reports.add_report_credentials(effects))
        self.prober.follow(effects.probes)

    def request_snapshot(self) -> None:
        self.courier.request_snapshot()

"""Drives a `ManagerSession` over gRPC, with one thread that makes the calls and one that reads the watch."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from random import Random

import tenacity

from autoscaler.controller.controller import Input, Registered, Rejected, Unreachable
from autoscaler.controller.resource_manager.client import ManagerClient
from autoscaler.controller.resource_manager.session import ConnectionEvent, ManagerSession
from autoscaler.core.state.effects import Effects
from autoscaler.model.errors import AutoscalerError, Reason
from autoscaler.model.protocol import Registration, Session, WatchBatch
from autoscaler.rpc.connection import Stream
from autoscaler.rpc.errors import is_retryable

log = logging.getLogger(__name__)


class ManagerConnection:
    """Sends the controller's effects to the manager, and passes the manager's updates and failures to `deliver`.

    `revive_manager` restarts the pool's own manager process if that has died.
    """

    def __init__(
        self,
        client: ManagerClient,
        registration: Registration,
        deliver: Callable[[Input], None],
        revive_manager: Callable[[], None],
    ) -> None:
        self._client = client
        self._deliver = deliver
        self._revive_manager = revive_manager
        self._state = ManagerSession(registration)
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._session_opened = threading.Condition(self._lock)
        self._closed = threading.Event()
        self._watch: Stream[WatchBatch] | None = None
        self._threads = [
            threading.Thread(target=self._repeat, args=(step,), name=f"autoscaler-{name}", daemon=True)
            for name, step in (("sender", self._send_next), ("watcher", self._watch_session))
        ]

    @property
    def session(self) -> Session | None:
        return self._state.session

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def submit(self, effects: Effects) -> None:
        with self._lock:
            self._state.submit(effects)
            if self._state.has_work:
                self._work.notify()

    def request_snapshot(self) -> None:
        with self._lock:
            self._state.request_snapshot()
            if self._watch:
                self._watch.cancel()

    def close(self) -> None:
        """Stops making calls and cancels the watch. To end a call in flight, also close the client."""
        with self._lock:
            self._closed.set()
            self._work.notify()
            self._session_opened.notify()
            if self._watch:
                self._watch.cancel()

    def join(self) -> None:
        for thread in self._threads:
            if thread.is_alive():
                thread.join()

    def _repeat(self, step: Callable[[], ConnectionEvent]) -> None:
        """Runs one thread: repeats `step` until the connection closes, and delivers each step's event."""
        random = Random()
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda event: isinstance(event, Unreachable)),
            wait=lambda retry: self._state.retry_delay(retry.attempt_number, random),
            stop=tenacity.stop_when_event_set(self._closed),
            sleep=self._pause,
            before_sleep=lambda retry: self._report(retry.outcome.result() if retry.outcome else None),
            retry_error_callback=lambda retry: None,
        )
        try:
            while not self._closed.is_set():
                self._report(retrying(step))
        except Exception as error:
            if not self._closed.is_set():
                log.exception("The link to the manager failed")
                self._report(Rejected(AutoscalerError(f"the link to the manager failed: {error!r}")))

    def _pause(self, seconds: float) -> None:
        self._closed.wait(seconds)

    def _report(self, event: ConnectionEvent) -> None:
        if event and not self._closed.is_set():
            self._deliver(event)
            if isinstance(event, Rejected):
                self.close()

    def _send_next(self) -> ConnectionEvent:
        state = self._state
        with self._lock:
            self._work.wait_for(lambda: state.has_work or self._closed.is_set(), state.heartbeat_interval)
            if self._closed.is_set():
                return None
            call, session, watch = state.next_call(), state.session, self._watch
            stalled = watch and state.check_for_stall(time.monotonic() - watch.heard_at)
        if watch and stalled:
            log.warning("The manager's watch stream has stalled; asking for a snapshot")
            watch.cancel()
        try:
            if isinstance(call, Registration):
                return self._register(call)
            assert session
            with self._reviving_manager():
                self._client.allocate(session, call)
        except AutoscalerError as error:
            with self._lock:
                return state.call_failed(error, session)
        with self._lock:
            return state.acknowledged(call)

    def _register(self, registration: Registration) -> ConnectionEvent:
        self._revive_manager()
        session, manager = self._client.register(registration)
        # Before the watch can open, since the controller needs the manager's capabilities to act on a snapshot.
        self._deliver(Registered(manager))
        with self._lock:
            self._session_opened.notify()
            return self._state.registered(session)

    def _watch_session(self) -> ConnectionEvent:
        state = self._state
        try:
            with self._reviving_manager():
                with self._lock:
                    self._session_opened.wait_for(lambda: state.session or self._closed.is_set())
                    if state.session is None or self._closed.is_set():
                        return None
                    watch = self._watch = self._client.watch(state.session, state.begin_watch(), state.keepalive)
                for batch in watch:
                    state.watch_received(batch)  # Needs no lock: no other thread uses the cursor.
                    self._deliver(batch)
                raise AutoscalerError("the manager ended the watch", Reason.UNAVAILABLE)
        except AutoscalerError as error:
            with self._lock:
                self._watch = None
                event = state.watch_failed(error)
                if state.has_work:
                    self._work.notify()
                return event

    @contextmanager
    def _reviving_manager(self) -> Iterator[None]:
        """If the block cannot reach the manager, restarts a manager process that has died. The error propagates."""
        try:
            yield
        except AutoscalerError as error:
            if is_retryable(error) and not self._closed.is_set():
                self._revive_manager()
            raise

"""Carries the link's calls to the manager and its updates back, each on a thread of its own."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import tenacity

from autoscaler.controller.controller import Input, Registered, Rejected, Sent, Unreachable
from autoscaler.controller.resource_manager.client import ManagerClient
from autoscaler.controller.resource_manager.session import ManagerSession
from autoscaler.core.state.effects import Effects
from autoscaler.model.errors import AutoscalerError, Reason
from autoscaler.model.protocol import Registration, Session, WatchBatch
from autoscaler.rpc.connection import Stream
from autoscaler.rpc.errors import is_retryable

KEEPALIVE = 5.0
_MISSED_KEEPALIVES = 3

log = logging.getLogger(__name__)


class ManagerConnection:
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
        self._link = ManagerSession(registration)
        self._heartbeat = min(KEEPALIVE, registration.lease / 4 or KEEPALIVE)
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._session_opened = threading.Condition(self._lock)
        self._closed = threading.Event()
        self._watch: Stream[WatchBatch] | None = None
        self._watched: Session | None = None
        self._cursor = 0
        self._wants_snapshot = False
        self._sending_fails = False
        self._threads = [
            threading.Thread(target=self._repeat, args=(step,), name=f"autoscaler-{name}", daemon=True)
            for name, step in (("sender", self._send_next), ("watcher", self._watch_session))
        ]

    @property
    def session(self) -> Session | None:
        return self._link.session

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def submit(self, effects: Effects) -> None:
        with self._lock:
            self._link.submit(effects)
            if self._link.has_work:
                self._work.notify()

    def request_snapshot(self) -> None:
        with self._lock:
            self._wants_snapshot = True
            if self._watch:
                self._watch.cancel()

    def close(self) -> None:
        """Starts no more calls. Closing the client ends the one in flight."""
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

    def _repeat(self, step: Callable[[], None]) -> None:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_retryable),
            wait=tenacity.wait_random_exponential(multiplier=0.05, max=min(2.0, self._heartbeat)),
            stop=tenacity.stop_when_event_set(self._closed),
            sleep=self._pause,
            before_sleep=lambda state: self._report_retry(state, sending=step == self._send_next),
            reraise=True,
        )
        try:
            while not self._closed.is_set():
                retrying(step)
        except Exception as error:
            if self._closed.is_set():
                return
            if not isinstance(error, AutoscalerError):
                log.exception("The link to the manager failed")
                error = AutoscalerError(f"the link to the manager failed: {error!r}")
            self._deliver(Rejected(error))
            self.close()

    def _pause(self, seconds: float) -> None:
        self._closed.wait(seconds)

    def _report_retry(self, state: tenacity.RetryCallState, *, sending: bool) -> None:
        error = state.outcome and state.outcome.exception()
        if isinstance(error, AutoscalerError):
            if sending:
                self._sending_fails = True
            self._deliver(Unreachable(error, sending))

    def _send_next(self) -> None:
        with self._lock:
            self._work.wait_for(lambda: self._link.has_work or self._closed.is_set(), self._heartbeat)
            call, session = self._link.next_call(), self._link.session
            watch = self._watch
        if self._closed.is_set():
            return
        if watch and time.monotonic() - watch.heard_at > _MISSED_KEEPALIVES * KEEPALIVE:
            log.warning("The manager's watch stream has stalled; asking for a snapshot")
            self.request_snapshot()
        if isinstance(call, Registration):
            self._register(call)
        elif session:
            with self._handle_session_errors(session):
                self._client.allocate(session, call)
                with self._lock:
                    self._link.acknowledged(call)
        if self._sending_fails:
            self._sending_fails = False
            self._deliver(Sent())

    def _register(self, registration: Registration) -> None:
        self._revive_manager()
        session, manager = self._client.register(registration)
        self._deliver(Registered(manager))
        with self._lock:
            self._link.registered(session)
            self._session_opened.notify()

    def _watch_session(self) -> None:
        with self._lock:
            self._session_opened.wait_for(lambda: self._link.session or self._closed.is_set())
            session = self._link.session
            if session is None or self._closed.is_set():
                return
            if self._wants_snapshot or session != self._watched:
                self._watched, self._cursor, self._wants_snapshot = session, 0, False
            watch = self._watch = self._client.watch(session, self._cursor, KEEPALIVE)
        heard = False
        try:
            with self._handle_session_errors(session):
                for update in watch:
                    heard, self._cursor = True, update.cursor
                    self._deliver(update)
                raise AutoscalerError("the manager ended the watch", Reason.UNAVAILABLE)
        except AutoscalerError as error:
            # Returning resets the backoff: a stream that worked is resumed at once.
            if not (is_retryable(error) and (heard or self._wants_snapshot)):
                raise
        finally:
            self._watch = None

    @contextmanager
    def _handle_session_errors(self, session: Session) -> Iterator[None]:
        """Starts the manager again if it has died, and registers again if it has forgotten us."""
        try:
            yield
        except AutoscalerError as error:
            if is_retryable(error) and not self._closed.is_set():
                self._revive_manager()
            if error.reason is not Reason.UNKNOWN_SESSION:
                raise
            with self._lock:
                self._link.session_lost(session)
                self._work.notify()

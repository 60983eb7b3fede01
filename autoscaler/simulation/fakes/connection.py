"""`controller.courier` with callbacks in place of its two threads, around the production link. Change them together."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from autoscaler.controller.controller import Input, Registered, Rejected, Sent, Unreachable
from autoscaler.controller.resource_manager.session import ManagerSession
from autoscaler.controller.resource_manager.threads import KEEPALIVE
from autoscaler.core.state.effects import Effects
from autoscaler.managers.simulated.clock import Timer
from autoscaler.model.errors import AutoscalerError, Reason
from autoscaler.model.protocol import AllocateBatch, ManagerInfo, Registration, Session, WatchBatch
from autoscaler.rpc.errors import is_retryable
from autoscaler.simulation.fakes.manager import Manager
from autoscaler.simulation.fakes.watch import Watch
from autoscaler.simulation.world import World

_STALLED_AFTER = 3 * KEEPALIVE


class SimulatedConnection:
    def __init__(
        self, world: World, manager: Manager, registration: Registration, deliver: Callable[[Input], None]
    ) -> None:
        self.link = ManagerSession(registration)
        self._world = world
        self._manager = manager
        self._deliver = deliver
        self._heartbeat = min(KEEPALIVE, registration.lease / 4 or KEEPALIVE)
        self._closed = False
        self._sending_fails = False
        self._resting: Timer | None = None
        self._watch: Watch | None = None
        self._watch_pauses = False
        self._watched: Session | None = None
        self._heard = False
        self._cursor = 0
        self._wants_snapshot = False
        self._send()

    def submit(self, effects: Effects) -> None:
        self.link.submit(effects)
        self._wake_sender()

    def request_snapshot(self) -> None:
        self._wants_snapshot = True
        if self._watch:
            self._drop_watch()
            self._open_watch()

    def close(self) -> None:
        self._closed = True
        self._drop_watch()

    def _sent(self) -> None:
        if self._sending_fails and not self._closed:
            self._sending_fails = False
            self._deliver(Sent())
        self._rest()

    def _rest(self) -> None:
        self._resting = self._world.clock.call_later(self._heartbeat, self._send)
        self._wake_sender()

    def _wake_sender(self) -> None:
        if self._resting and self.link.has_work:
            self._resting.cancel()
            self._send()

    def _send(self) -> None:
        self._resting = None
        if self._closed:
            return
        call, session = self.link.next_call(), self.link.session
        if self._watch and self._world.clock.now - self._watch.heard_at > _STALLED_AFTER:
            self._world.trace("courier", "the watch has stalled")
            self.request_snapshot()
        if isinstance(call, Registration):
            self._manager.register(call, self._registered)
        elif session:
            if call.requests or call.releases or call.forgets:
                ids = [request.id for request in call.requests]
                self._world.trace("courier", "requests %s, releases %s, forgets %s", ids, call.releases, call.forgets)
            self._manager.allocate(session, call, partial(self._allocated, session, call))

    def _registered(self, reply: tuple[Session, ManagerInfo] | AutoscalerError) -> None:
        if isinstance(reply, AutoscalerError):
            self._failed(reply, None, sending=True)
        elif not self._closed:
            self._deliver(Registered(reply[1]))
            self.link.registered(reply[0])
            self._open_watch()
            self._sent()

    def _allocated(self, session: Session, allocation: AllocateBatch, error: AutoscalerError | None) -> None:
        if error:
            self._failed(error, session, sending=True)
        else:
            self.link.acknowledged(allocation)
            self._sent()

    def _open_watch(self) -> None:
        session = self.link.session
        if session is None or self._closed or self._watch or self._watch_pauses:
            return
        if self._wants_snapshot or session != self._watched:
            self._watched, self._cursor, self._wants_snapshot = session, 0, False
        self._heard = False
        self._watch = self._manager.watch(session, self._cursor, self._receive)

    def _receive(self, message: WatchBatch | AutoscalerError) -> None:
        if isinstance(message, WatchBatch):
            self._heard, self._cursor = True, message.cursor
            self._deliver(message)
            return
        self._drop_watch()
        if is_retryable(message) and self._heard:
            self._open_watch()
        else:
            self._watch_pauses = True
            self._failed(message, self._watched, sending=False)

    def _resume_watch(self) -> None:
        self._watch_pauses = False
        self._open_watch()

    def _drop_watch(self) -> None:
        if self._watch:
            self._watch.cancel()
            self._watch = None

    def _failed(self, error: AutoscalerError, session: Session | None, *, sending: bool) -> None:
        if self._closed:
            return
        if is_retryable(error):
            self._sending_fails |= sending
            self._deliver(Unreachable(error, sending))
            self._world.within(0, 2, self._rest if sending else self._resume_watch)
        elif session and error.reason is Reason.UNKNOWN_SESSION:
            self.link.session_lost(session)
            self._wake_sender()
            if sending:
                self._sent()
            else:
                self._resume_watch()
        else:
            self._deliver(Rejected(error))
            self.close()

"""Decides the next call to the manager. It has no I/O, so a simulator can run it."""

from __future__ import annotations

from collections import deque
from dataclasses import replace
from typing import TypeVar

from autoscaler.core.state.effects import Effects
from autoscaler.model.protocol import AllocateBatch, ContainerRequest, Launch, Registration, Session

# With these a batch stays well below gRPC's limit on a message, even at four bytes a character. Small batches also
# let the manager work on one while the controller takes the answers to another.
BATCH_ITEMS = 2000
_BATCH_LAUNCH_CHARS = 256 * 1024

Item = TypeVar("Item")


class ManagerSession:
    """One call is in flight at a time, and is repeated until it is answered, so the manager sees them in order."""

    def __init__(self, registration: Registration) -> None:
        self.session: Session | None = None
        self._registration = registration
        self._last_sent_id = registration.last_container_id
        self._in_flight: AllocateBatch | None = None
        self._requests: deque[ContainerRequest] = deque()
        self._releases: deque[int] = deque()
        self._forgets: deque[int] = deque()
        self._avoided_nodes: frozenset[str] = frozenset()
        self._sent_avoided_nodes: frozenset[str] = frozenset()

    def submit(self, effects: Effects) -> None:
        """Only for effects that have been stored."""
        self._requests.extend(effects.requests)
        self._releases.extend(effects.releases)
        self._forgets.extend(effects.forgets)
        self._avoided_nodes = effects.avoided_nodes

    @property
    def has_work(self) -> bool:
        waiting = self._in_flight or self._requests or self._releases or self._forgets
        return bool(self.session is None or waiting or self._avoided_nodes != self._sent_avoided_nodes)

    def next_call(self) -> Registration | AllocateBatch:
        """With no work, this is an empty allocation, which renews the lease."""
        if self.session is None:
            return replace(self._registration, last_container_id=self._last_sent_id)
        if self._in_flight is None:
            requests = self._take_requests()
            # The manager ignores the release of an id that it has not yet been asked for.
            releases = [] if self._requests else _take(self._releases)
            self._in_flight = AllocateBatch(self._avoided_nodes, requests, releases, _take(self._forgets))
            self._sent_avoided_nodes = self._avoided_nodes
        return self._in_flight

    def registered(self, session: Session) -> None:
        self.session = session
        # If the application ends from now on, that is news to report, not to undo.
        self._registration = replace(self._registration, revive=False)

    def acknowledged(self, allocation: AllocateBatch) -> None:
        if allocation is self._in_flight:
            self._in_flight = None

    def session_lost(self, session: Session) -> None:
        """The call in flight may have started workers, so it is dropped; the next snapshot settles its fate."""
        if session == self.session:
            self.session = self._in_flight = None
            self._sent_avoided_nodes = frozenset()

    def _take_requests(self) -> list[ContainerRequest]:
        batch: list[ContainerRequest] = []
        launch_chars = 0
        while self._requests and len(batch) < BATCH_ITEMS and launch_chars < _BATCH_LAUNCH_CHARS:
            request = self._requests.popleft()
            if not batch or request.launch is not batch[-1].launch:
                launch_chars += _size(request.launch)
            launch_chars += len(request.node) + len(request.disfavored_node)
            batch.append(request)
            self._last_sent_id = request.id
        return batch


def _size(launch: Launch) -> int:
    texts = (launch.profile, launch.cwd, *launch.command, *launch.env, *launch.env.values(), *launch.constraints)
    shipped = sum(len(each.source) + len(each.name) + 4 for each in launch.shipments)
    resources = sum(len(name) + 12 for name in launch.resources)
    return sum(len(text) + 2 for text in (*texts, launch.image)) + shipped + resources


def _take(queue: deque[Item]) -> list[Item]:
    return [queue.popleft() for _ in range(min(len(queue), BATCH_ITEMS))]

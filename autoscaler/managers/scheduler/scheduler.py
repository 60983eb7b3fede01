"""Decides which node each container gets, by constraints and memory. No I/O and no clock.

Requests are served oldest first, each on the allowed node with the most room. One that does not fit is passed by
those that do. So that it cannot be passed for ever, the oldest such request of each scope reserves the memory that
comes free on one node. That memory may never add up, so a reservation that holds up others lapses after a while,
and lasts twice as long the next time.

A step's work grows with the number of distinct kinds of request that wait, and not with the number of containers.
A pinned request is looked at only when its node changes.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, Protocol

from autoscaler.config.constraints import matches
from autoscaler.managers.backend import ContainerKey
from autoscaler.managers.scheduler.capacity import (
    CapacityIndex,
    Constraints,
    NodeCapacity,
    unschedulable_reason,
    unschedulable_reason_on,
)
from autoscaler.model.protocol import Node, NodeState, NodeUsage, value_type

FIRST_PATIENCE = 10.0
LONGEST_PATIENCE = 3600.0


@value_type
class Grant:
    key: ContainerKey
    node: str
    memory_mb: int


@value_type
class Wait:
    key: ContainerKey
    reason: str
    """Completes "waiting for"."""


class Holding(Protocol):
    @property
    def node(self) -> str: ...

    @property
    def memory_mb(self) -> int: ...


class _Scope(NamedTuple):
    constraints: Constraints
    pinned_to: str


class _Kind(NamedTuple):
    application_id: str
    memory_mb: int
    scope: _Scope


@lru_cache(maxsize=64)
def _kind(application_id: str, memory_mb: int, constraints: Constraints, pinned_to: str) -> _Kind:
    return _Kind(application_id, memory_mb, _Scope(constraints, pinned_to))


@value_type
class _Request:
    key: ContainerKey
    memory_mb: int
    disfavored_node: str
    scope: _Scope
    arrival: int
    kind: _Kind


@dataclass(slots=True)
class _Queue:
    """The requests of one kind. If the first does not fit, none does."""

    requests: OrderedDict[ContainerKey, _Request] = field(default_factory=OrderedDict)
    reason: str = ""
    unreported: dict[ContainerKey, None] = field(default_factory=dict)
    obstacle: str = ""
    obstacle_version: int = -1

    @property
    def first(self) -> _Request:
        return next(iter(self.requests.values()))


@dataclass(slots=True)
class _Reservation:
    request: _Request
    room: NodeCapacity
    patience: float
    lapses_at: float | None = None


class Scheduler:
    """Make any number of changes, then call `decide`; call it again at `deadline`."""

    def __init__(self) -> None:
        self._rooms = CapacityIndex()
        self._leaving: dict[str, NodeCapacity] = {}  # Removed nodes whose containers are still ending.
        self._avoided: dict[str, frozenset[str]] = {}
        self._version = 0  # Rises whenever the nodes that a request could use may have changed.
        self._granted: dict[ContainerKey, Grant] = {}
        self._waiting: dict[ContainerKey, _Request] = {}
        self._queues: dict[str, dict[_Kind, _Queue]] = {}  # By the node that they are pinned to, or "".
        self._dirty_nodes: dict[str, None] = {}  # The nodes whose pinned requests need another look.
        self._reservations: dict[_Scope, _Reservation] = {}
        self._reserved: dict[str, _Reservation] = {}  # The same, by node.
        self._saving: dict[str, _Reservation] = {}  # Those of them that have kept back some memory.
        self._arrivals = itertools.count()

    @property
    def deadline(self) -> float | None:
        return min((each.lapses_at for each in self._saving.values() if each.lapses_at is not None), default=None)

    def free_mb(self, node_id: str) -> int:
        """The node's total, less its containers and any reservation."""
        return self._rooms.by_id[node_id].free_mb

    def usage(self, containers: Iterable[Holding]) -> list[NodeUsage]:
        """Sets a backend's own record of its containers beside ours. What is reserved counts as free."""
        used = _memory_by_node(containers)
        rooms = self._rooms.by_id.values()
        return [NodeUsage(r.id, r.node.memory_mb, used[r.id], r.free_mb + r.reserved_mb) for r in rooms]

    def put_node(self, node: Node) -> None:
        """Add or change a node. Its containers stay."""
        room = (
            self._take_out(node.id) if node.id in self._rooms.by_id else self._leaving.pop(node.id, NodeCapacity(node))
        )
        room.node = node
        self._rooms.add(room)
        self._dirty_nodes[node.id] = None
        self._version += 1

    def remove_node(self, node_id: str) -> list[ContainerKey]:
        """Returns its containers. Until they are released, they count against a new node of the same name."""
        room = self._take_out(node_id)
        if room.containers:
            self._leaving[node_id] = room
        self._dirty_nodes[node_id] = None
        self._version += 1
        return list(room.containers)

    def avoid(self, application_id: str, nodes: frozenset[str]) -> None:
        if nodes:
            self._avoided[application_id] = nodes
        else:
            self._avoided.pop(application_id, None)
        self._version += 1
        for node_id in sorted(nodes):
            if (reservation := self._reserved.get(node_id)) and self._avoids(reservation.request, node_id):
                self._drop(reservation)

    def request(
        self,
        key: ContainerKey,
        memory_mb: int,
        disfavored_node: str = "",
        constraints: Constraints = (),
        pinned_to: str = "",
        placeholder: ContainerKey | None = None,
    ) -> Grant | None:
        """The placeholder is released. If its room will do, that is granted at once; otherwise `decide` answers."""
        if key in self._waiting or key in self._granted:
            raise ValueError(f"{key} was already requested")
        kind = _kind(key.application_id, memory_mb, constraints, pinned_to)
        request = _Request(key, memory_mb, disfavored_node, kind.scope, next(self._arrivals), kind)
        if placeholder:
            if grant := self._swap(placeholder, request):
                return grant
            self.release(placeholder)
        self._waiting[key] = request
        queues = self._queues.setdefault(pinned_to, {})
        queue = queues.get(kind) or queues.setdefault(kind, _Queue())
        queue.requests[key] = request
        queue.unreported[key] = None
        self._dirty_nodes[pinned_to] = None
        return None

    def release(self, key: ContainerKey) -> None:
        """Cancel a request or give back a grant. A repeat changes nothing."""
        if request := self._waiting.get(key):
            self._dequeue(request)
        elif grant := self._granted.pop(key, None):
            room = self._rooms.by_id.get(grant.node) or self._leaving[grant.node]
            del room.containers[key]
            self._give_back(room, grant.memory_mb)
            if not room.containers:
                self._leaving.pop(room.id, None)

    def decide(self, now: float) -> list[Grant | Wait]:
        """Grant what fits. A request that does not is told why once, and again only if the reason changes."""
        self._lapse_reservations(now)
        decisions: list[Grant | Wait] = []
        turns = self._turns(self._queues_due())
        while turns:
            kind = heapq.heappop(turns)[1]
            queue = self._queues[kind.scope.pinned_to][kind]
            request = queue.first
            room = self._choose(request)
            if room is None:
                self._hold(queue, now)
                continue
            reservation = self._reservation_of(request)
            self._dequeue(request)
            self._adjust(room, request.memory_mb)
            decisions.append(self._grant(request, room))
            if reservation:
                # What is left of the reservation may suit a request that has had its turn.
                again = self._turns(self._queues_for(("", kind.scope.pinned_to, reservation.room.id)))
                turns = sorted({*turns, *again})
            elif queue.requests:
                heapq.heappush(turns, (queue.first.arrival, kind))
        for queue in self._queues_due():
            decisions.extend(self._news(queue))
        self._dirty_nodes = {}
        self._rooms.prune({kind.scope.constraints for kind in self._queues.get("", ())})
        return decisions

    def check(self) -> None:
        """Raise AssertionError unless each node's free memory is its total less what is used or reserved."""
        used = _memory_by_node(self._granted.values())
        rooms, reservations = [*self._rooms.by_id.values(), *self._leaving.values()], self._reservations.values()
        reservable = {each.room.id: each.request.memory_mb for each in reservations}
        placed = {key: room.id for room in rooms for key in room.containers}
        queued = {key for queue in self._queues_for(self._queues) for key in queue.requests}
        rules = {
            "used memory is the sum of the grants": all(room.used_mb == used[room.id] for room in rooms),
            "no node is overcommitted": all(room.free_mb >= 0 for room in rooms),
            "only a reservation reserves": all(0 <= r.reserved_mb <= reservable.get(r.id, 0) for r in rooms),
            "a reservation's request waits": all(each.request.key in self._waiting for each in reservations),
            "a node has one reservation": len(reservations) == len(reservable) == len(self._reserved),
            "saved memory can lapse": self._saving.keys() == {room.id for room in rooms if room.reserved_mb},
            "nodes hold their grants": placed == {key: grant.node for key, grant in self._granted.items()},
            "the queues hold what waits": queued == self._waiting.keys() and queued.isdisjoint(placed),
            "nodes are ranked by room": self._rooms.are_ranked(),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise AssertionError(f"placement no longer ensures that {'; '.join(broken)}")

    def _queues_for(self, pins: Iterable[str]) -> list[_Queue]:
        return [queue for pin in dict.fromkeys(pins) for queue in self._queues.get(pin, {}).values()]

    def _queues_due(self) -> list[_Queue]:
        return self._queues_for(("", *self._dirty_nodes))

    def _turns(self, queues: list[_Queue]) -> list[tuple[int, _Kind]]:
        return sorted((queue.first.arrival, queue.first.kind) for queue in queues)

    def _avoids(self, request: _Request, node_id: str) -> bool:
        return not request.scope.pinned_to and node_id in self._avoided.get(request.key.application_id, ())

    def _open_rooms(self, request: _Request) -> Iterable[NodeCapacity]:
        """The nodes that it may use, roomiest first."""
        constraints, pinned_to = request.scope
        if pinned_to:
            room = self._rooms.by_id.get(pinned_to)
            return (room,) if room and room.takes(constraints) else ()
        rooms, avoided = self._rooms.by_free_memory(constraints), self._avoided.get(request.key.application_id)
        return (room for room in rooms if room.id not in avoided) if avoided else rooms

    def _choose(self, request: _Request) -> NodeCapacity | None:
        last_resort = None
        reservation = self._reservation_of(request)
        if reservation and reservation.room.free_mb + reservation.room.reserved_mb >= request.memory_mb:
            if reservation.room.id != request.disfavored_node:
                return reservation.room
            last_resort = reservation.room
        for room in self._open_rooms(request):
            if room.free_mb < request.memory_mb:
                break
            if room.id != request.disfavored_node:
                return room
            last_resort = room
        return last_resort

    def _grant(self, request: _Request, room: NodeCapacity) -> Grant:
        room.containers[request.key] = None
        grant = self._granted[request.key] = Grant(request.key, room.id, request.memory_mb)
        return grant

    def _swap(self, placeholder: ContainerKey, request: _Request) -> Grant | None:
        held = self._granted.get(placeholder)
        room = self._rooms.by_id.get(held.node) if held else None
        if not held or not room or held.memory_mb < request.memory_mb or room.node.state == NodeState.DRAINING:
            return None
        if request.scope.pinned_to not in ("", room.id) or not matches(request.scope.constraints, room.node):
            return None
        del self._granted[placeholder], room.containers[placeholder]
        self._give_back(room, held.memory_mb - request.memory_mb)
        return self._grant(request, room)

    def _dequeue(self, request: _Request) -> None:
        if reservation := self._reservation_of(request):
            self._drop(reservation)
        queues = self._queues[request.scope.pinned_to]
        queue = queues[request.kind]
        del self._waiting[request.key], queue.requests[request.key]
        queue.unreported.pop(request.key, None)
        if not queue.requests:
            del queues[request.kind]
            if not queues:
                del self._queues[request.scope.pinned_to]

    def _take_out(self, node_id: str) -> NodeCapacity:
        if reservation := self._reserved.get(node_id):
            self._drop(reservation)
        room = self._rooms.by_id[node_id]
        self._rooms.remove(room)
        return room

    def _give_back(self, room: NodeCapacity, memory_mb: int) -> None:
        kept_mb = 0
        if memory_mb and (reservation := self._reserved.get(room.id)):
            kept_mb = min(memory_mb, reservation.request.memory_mb - room.reserved_mb)
            self._saving[room.id] = reservation
        self._adjust(room, used_mb=-memory_mb, reserved_mb=kept_mb)

    def _adjust(self, room: NodeCapacity, used_mb: int = 0, reserved_mb: int = 0) -> None:
        self._rooms.adjust(room, used_mb, reserved_mb)
        self._dirty_nodes[room.id] = None

    def _reservation_of(self, request: _Request) -> _Reservation | None:
        reservation = self._reservations.get(request.scope) if self._reservations else None
        return reservation if reservation and reservation.request is request else None

    def _hold(self, queue: _Queue, now: float) -> None:
        """Note that a request does not fit: it may reserve, or be held up by those that have."""
        if self._obstacle(queue):
            return
        request = queue.first
        constraints, pinned_to = request.scope
        if request.scope not in self._reservations:
            self._reserve(request, FIRST_PATIENCE)
        for node_id in (pinned_to,) if pinned_to else self._saving:
            other = self._saving.get(node_id)
            if other and other.lapses_at is None and other.request is not request:
                fits = request.memory_mb <= other.room.free_mb + other.room.reserved_mb
                if fits and other.room.takes(constraints) and not self._avoids(request, node_id):
                    other.lapses_at = now + other.patience

    def _reserve(self, request: _Request, patience: float) -> None:
        for room in self._open_rooms(request):
            if room.node.memory_mb >= request.memory_mb and room.id not in self._reserved:
                self._reservations[request.scope] = self._reserved[room.id] = _Reservation(request, room, patience)
                return

    def _lapse_reservations(self, now: float) -> None:
        for reservation in list(self._saving.values()):
            if reservation.lapses_at is not None and now >= reservation.lapses_at:
                self._drop(reservation)
                self._reserve(reservation.request, min(2 * reservation.patience, LONGEST_PATIENCE))

    def _drop(self, reservation: _Reservation) -> None:
        room = reservation.room
        self._adjust(room, reserved_mb=-room.reserved_mb)
        del self._reservations[reservation.request.scope], self._reserved[room.id]
        self._saving.pop(room.id, None)

    def _obstacle(self, queue: _Queue) -> str:
        if queue.obstacle_version != self._version:
            application_id, memory_mb, (constraints, pinned_to) = queue.first.kind
            if pinned_to:
                room = self._rooms.by_id.get(pinned_to)
                queue.obstacle = unschedulable_reason_on(pinned_to, room.node if room else None, memory_mb, constraints)
            else:
                nodes = (room.node for room in self._rooms.by_id.values())
                queue.obstacle = unschedulable_reason(
                    nodes, memory_mb, constraints, self._avoided.get(application_id, ())
                )
            queue.obstacle_version = self._version
        return queue.obstacle

    def _news(self, queue: _Queue) -> list[Wait]:
        _, memory_mb, (constraints, pinned_to) = queue.first.kind
        where = f" on node {pinned_to}" if pinned_to else " on a matching node" if constraints else ""
        reason = self._obstacle(queue) or f"{memory_mb} MiB of memory to come free{where}"
        waits = [Wait(key, reason) for key in (queue.unreported if reason == queue.reason else queue.requests)]
        queue.reason = reason
        queue.unreported = {}
        return waits


def _memory_by_node(holdings: Iterable[Holding]) -> Counter[str]:
    used: Counter[str] = Counter()
    for holding in holdings:
        used[holding.node] += holding.memory_mb
    return used

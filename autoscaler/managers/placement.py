"""Decides which node each container gets, by memory alone. No I/O and no clock.

Requests are served oldest first, each on the node with the most room. One that does not fit is passed by
those that do. So that it cannot be passed for ever, the oldest such request reserves the memory that comes
free on one node. That memory may never add up, so a reservation that holds up others lapses after a while,
and lasts twice as long the next time.

A step's work grows with the number of distinct sizes that wait, and not with the number of containers.
"""

from __future__ import annotations

import heapq
import itertools
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from autoscaler.managers.backend import ContainerKey

FIRST_PATIENCE = 10.0
LONGEST_PATIENCE = 3600.0


@dataclass(frozen=True, slots=True)
class Grant:
    key: ContainerKey
    node: str
    memory_mb: int


@dataclass(frozen=True, slots=True)
class Wait:
    key: ContainerKey
    reason: str
    """Completes "waiting for"."""


@dataclass(slots=True)
class _Node:
    id: str
    total_mb: int
    used_mb: int = 0
    reserved_mb: int = 0
    containers: dict[ContainerKey, None] = field(default_factory=dict)

    @property
    def free_mb(self) -> int:
        return self.total_mb - self.used_mb - self.reserved_mb


@dataclass(frozen=True, slots=True)
class _Request:
    key: ContainerKey
    memory_mb: int
    disfavored_node: str
    arrival: int


@dataclass(slots=True)
class _Queue:
    """One application's requests of one size. If the first does not fit, none does."""

    requests: OrderedDict[ContainerKey, _Request] = field(default_factory=OrderedDict)
    reason: str = ""
    untold: dict[ContainerKey, None] = field(default_factory=dict)

    @property
    def first(self) -> _Request:
        return next(iter(self.requests.values()))


@dataclass(slots=True)
class _Reservation:
    request: _Request
    node: _Node
    patience: float
    lapses_at: float | None = None


class Placement:
    """Make any number of changes, then call `decide`; call it again at `deadline`."""

    def __init__(self) -> None:
        self._nodes: dict[str, _Node] = {}
        self._roomiest: list[tuple[int, str]] = []
        self._largest: list[tuple[int, str]] = []
        self._avoided: dict[str, frozenset[str]] = {}
        self._granted: dict[ContainerKey, Grant] = {}
        self._waiting: dict[ContainerKey, _Request] = {}
        self._queues: dict[tuple[str, int], _Queue] = {}
        self._reservation: _Reservation | None = None
        self._arrivals = itertools.count()

    @property
    def deadline(self) -> float | None:
        return self._reservation.lapses_at if self._reservation else None

    def free_mb(self, node_id: str) -> int:
        """The node's total, less its containers and any reservation."""
        return self._nodes[node_id].free_mb

    def add_node(self, node_id: str, memory_mb: int) -> None:
        if node_id in self._nodes:
            raise ValueError(f"node {node_id!r} was already added")
        self._nodes[node_id] = _Node(node_id, memory_mb)
        insort(self._roomiest, (-memory_mb, node_id))
        insort(self._largest, (-memory_mb, node_id))

    def remove_node(self, node_id: str) -> list[ContainerKey]:
        """Returns the containers that were on it, which count as released."""
        if self._reservation and self._reservation.node.id == node_id:
            self._drop_reservation()
        node = self._nodes.pop(node_id)
        del self._roomiest[bisect_left(self._roomiest, (-node.free_mb, node_id))]
        del self._largest[bisect_left(self._largest, (-node.total_mb, node_id))]
        for key in node.containers:
            del self._granted[key]
        return list(node.containers)

    def avoid(self, application_id: str, nodes: frozenset[str]) -> None:
        if nodes:
            self._avoided[application_id] = nodes
        else:
            self._avoided.pop(application_id, None)
        if self._reservation and not self._allows(self._reservation.request, self._reservation.node.id):
            self._drop_reservation()

    def request(self, key: ContainerKey, memory_mb: int, disfavored_node: str = "") -> None:
        if key in self._waiting or key in self._granted:
            raise ValueError(f"{key} was already requested")
        request = self._waiting[key] = _Request(key, memory_mb, disfavored_node, next(self._arrivals))
        queue = self._queues.setdefault((key.application_id, memory_mb), _Queue())
        queue.requests[key] = request
        queue.untold[key] = None

    def release(self, key: ContainerKey) -> None:
        """Cancel a request or give back a grant. A repeat changes nothing."""
        if request := self._waiting.get(key):
            self._dequeue(request)
        elif grant := self._granted.pop(key, None):
            node = self._nodes[grant.node]
            del node.containers[key]
            kept_mb = 0
            if self._reservation and self._reservation.node is node:
                kept_mb = min(grant.memory_mb, self._reservation.request.memory_mb - node.reserved_mb)
            self._adjust(node, used_mb=-grant.memory_mb, reserved_mb=kept_mb)

    def decide(self, now: float) -> list[Grant | Wait]:
        """Grant what fits. A request that does not is told why once, and again only if the reason changes."""
        self._lapse_reservation(now)
        decisions: list[Grant | Wait] = []
        turns = self._turns()
        while turns:
            name = heapq.heappop(turns)[1]
            queue = self._queues[name]
            request = queue.first
            node = self._choose(request)
            if node is None:
                self._hold(request, now)
                continue
            had_reservation = self._reservation is not None and self._reservation.request is request
            decisions.append(self._grant(request, node))
            if had_reservation:
                # What is left of the reservation may suit a request that has had its turn.
                turns = self._turns()
            elif queue.requests:
                heapq.heappush(turns, (queue.first.arrival, name))
        for queue in self._queues.values():
            decisions.extend(self._news(queue))
        return decisions

    def check(self) -> None:
        """Raise AssertionError unless each node's free memory is its total less what is used or reserved."""
        used: Counter[str] = Counter()
        for grant in self._granted.values():
            used[grant.node] += grant.memory_mb
        nodes, reservation = self._nodes.values(), self._reservation
        reservable = {reservation.node.id: reservation.request.memory_mb} if reservation else {}
        placed = {key: node.id for node in nodes for key in node.containers}
        queued = {key for queue in self._queues.values() for key in queue.requests}
        rules = {
            "used memory is the sum of the grants": all(node.used_mb == used[node.id] for node in nodes),
            "no node is overcommitted": all(node.free_mb >= 0 for node in nodes),
            "only a reservation reserves": all(0 <= n.reserved_mb <= reservable.get(n.id, 0) for n in nodes),
            "a reservation's request waits": not reservation or reservation.request.key in self._waiting,
            "nodes hold their grants": placed == {key: grant.node for key, grant in self._granted.items()},
            "the queues hold what waits": queued == self._waiting.keys() and queued.isdisjoint(placed),
            "nodes are ranked by room": self._roomiest == sorted((-n.free_mb, n.id) for n in nodes),
            "nodes are ranked by size": self._largest == sorted((-n.total_mb, n.id) for n in nodes),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise AssertionError(f"placement no longer ensures that {'; '.join(broken)}")

    def _turns(self) -> list[tuple[int, tuple[str, int]]]:
        return sorted((queue.first.arrival, name) for name, queue in self._queues.items())

    def _allows(self, request: _Request, node_id: str) -> bool:
        return node_id not in self._avoided.get(request.key.application_id, ())

    def _choose(self, request: _Request) -> _Node | None:
        candidates: list[_Node] = []
        if self._reservation and self._reservation.request is request:
            reserved = self._reservation.node
            if reserved.free_mb + reserved.reserved_mb >= request.memory_mb:
                candidates.append(reserved)
        for negated_free_mb, node_id in self._roomiest:
            if -negated_free_mb < request.memory_mb:
                break
            if self._allows(request, node_id):
                candidates.append(self._nodes[node_id])
                if node_id != request.disfavored_node:
                    break
        return min(candidates, key=lambda node: node.id == request.disfavored_node, default=None)

    def _grant(self, request: _Request, node: _Node) -> Grant:
        self._dequeue(request)
        self._adjust(node, used_mb=request.memory_mb)
        node.containers[request.key] = None
        grant = self._granted[request.key] = Grant(request.key, node.id, request.memory_mb)
        return grant

    def _dequeue(self, request: _Request) -> None:
        if self._reservation and self._reservation.request is request:
            self._drop_reservation()
        name = (request.key.application_id, request.memory_mb)
        queue = self._queues[name]
        del self._waiting[request.key], queue.requests[request.key]
        queue.untold.pop(request.key, None)
        if not queue.requests:
            del self._queues[name]

    def _adjust(self, node: _Node, used_mb: int = 0, reserved_mb: int = 0) -> None:
        del self._roomiest[bisect_left(self._roomiest, (-node.free_mb, node.id))]
        node.used_mb += used_mb
        node.reserved_mb += reserved_mb
        insort(self._roomiest, (-node.free_mb, node.id))

    def _hold(self, request: _Request, now: float) -> None:
        """Note that a request does not fit: it may reserve, or be held up by the one that has."""
        reservation = self._reservation
        if reservation is None:
            if self._could_fit(request):
                self._reserve(request, FIRST_PATIENCE)
        elif reservation.lapses_at is None and reservation.request is not request:
            node = reservation.node
            if self._allows(request, node.id) and request.memory_mb <= node.free_mb + node.reserved_mb:
                reservation.lapses_at = now + reservation.patience

    def _reserve(self, request: _Request, patience: float) -> None:
        nodes = (self._nodes[node_id] for _, node_id in self._roomiest if self._allows(request, node_id))
        node = next(node for node in nodes if node.total_mb >= request.memory_mb)
        self._reservation = _Reservation(request, node, patience)

    def _lapse_reservation(self, now: float) -> None:
        reservation = self._reservation
        if reservation and reservation.lapses_at is not None and now >= reservation.lapses_at:
            self._drop_reservation()
            self._reserve(reservation.request, min(2 * reservation.patience, LONGEST_PATIENCE))

    def _drop_reservation(self) -> None:
        if self._reservation:
            self._adjust(self._reservation.node, reserved_mb=-self._reservation.node.reserved_mb)
            self._reservation = None

    def _could_fit(self, request: _Request) -> bool:
        sizes = (-negated_mb for negated_mb, node_id in self._largest if self._allows(request, node_id))
        return next(sizes, -1) >= request.memory_mb

    def _news(self, queue: _Queue) -> list[Wait]:
        request = queue.first
        if self._could_fit(request):
            reason = f"{request.memory_mb} MiB of memory to come free"
        elif self._largest and -self._largest[0][0] >= request.memory_mb:
            reason = f"a node with {request.memory_mb} MiB of memory: those that large are being avoided"
        else:
            reason = f"a node with {request.memory_mb} MiB of memory: none is that large"
        waits = [Wait(key, reason) for key in (queue.untold if reason == queue.reason else queue.requests)]
        queue.reason = reason
        queue.untold = {}
        return waits

"""Each node's free memory, an index of nodes by free memory, and the reasons why a request fits no node."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from operator import itemgetter

from autoscaler.config.constraints import matches
from autoscaler.managers.backend import ContainerKey
from autoscaler.model.protocol import Node, NodeState

_SPARE_RANKINGS = 16
_NODE_ID = itemgetter(1)

Constraints = tuple[str, ...]
_LONGEST_CONSTRAINTS = 200


@dataclass(slots=True, eq=False)
class NodeCapacity:
    """One node, with the memory that its containers use and that a reservation holds back."""

    node: Node
    used_mb: int = 0
    reserved_mb: int = 0
    containers: dict[ContainerKey, None] = field(default_factory=dict)
    id: str = field(init=False)

    def __post_init__(self) -> None:
        self.id = self.node.id

    @property
    def free_mb(self) -> int:
        return self.node.memory_mb - self.used_mb - self.reserved_mb

    def accepts(self, constraints: Constraints) -> bool:
        return self.node.state == NodeState.ACTIVE and matches(constraints, self.node)


class CapacityIndex:
    """Keeps a ranking of nodes by free memory for each set of constraints in use."""

    def __init__(self) -> None:
        self.by_id: dict[str, NodeCapacity] = {}
        self._rankings: dict[Constraints, list[tuple[int, str]]] = {}

    def add(self, capacity: NodeCapacity) -> None:
        self.by_id[capacity.id] = capacity
        for constraints, ranking in self._rankings.items():
            if capacity.accepts(constraints):
                insort(ranking, _rank(capacity))

    def remove(self, capacity: NodeCapacity) -> None:
        del self.by_id[capacity.id]
        self._unrank(capacity)

    def adjust(self, capacity: NodeCapacity, used_mb: int, reserved_mb: int) -> None:
        rankings = self._unrank(capacity)
        capacity.used_mb += used_mb
        capacity.reserved_mb += reserved_mb
        rank = _rank(capacity)
        for ranking in rankings:
            insort(ranking, rank)

    def by_free_memory(self, constraints: Constraints) -> Iterator[NodeCapacity]:
        """Returns the active nodes that match the constraints, most free memory first."""
        if constraints not in self._rankings:
            self._rankings[constraints] = self._ranking(constraints)
        return map(self.by_id.__getitem__, map(_NODE_ID, self._rankings[constraints]))

    def prune(self, needed: Collection[Constraints]) -> None:
        """Drops unneeded rankings once there are many: each slows every grant, but rebuilding one scans all nodes."""
        if len(self._rankings) > len(needed) + _SPARE_RANKINGS:
            self._rankings = {key: ranking for key, ranking in self._rankings.items() if key in needed}

    def rankings_are_current(self) -> bool:
        return all(ranking == self._ranking(constraints) for constraints, ranking in self._rankings.items())

    def _ranking(self, constraints: Constraints) -> list[tuple[int, str]]:
        return sorted(_rank(capacity) for capacity in self.by_id.values() if capacity.accepts(constraints))

    def _unrank(self, capacity: NodeCapacity) -> list[list[tuple[int, str]]]:
        """Removes the node from every ranking, and returns those that held it."""
        rank, found = _rank(capacity), []
        for ranking in self._rankings.values():
            position = bisect_left(ranking, rank)
            if position < len(ranking) and ranking[position] == rank:
                del ranking[position]
                found.append(ranking)
        return found


def _rank(capacity: NodeCapacity) -> tuple[int, str]:
    return -capacity.free_mb, capacity.id


def unschedulable_reason(
    nodes: Iterable[Node], memory_mb: int, constraints: tuple[str, ...], avoided: Collection[str]
) -> str:
    """Says why no node could take the request even if it were empty, or returns "" if one could.

    The text completes the phrase "waiting for".
    """
    matched, causes = False, set()
    for node in nodes:
        if matches(constraints, node):
            matched = True
            if node.memory_mb < memory_mb:
                continue
            if node.state == NodeState.ACTIVE and node.id not in avoided:
                return ""
            causes.add("being avoided" if node.state == NodeState.ACTIVE else node.state)
    if constraints and not matched:
        return f"a node that matches {_listed(constraints)}: none does"
    cause = f"those that large are {' or '.join(sorted(causes))}" if causes else "none is that large"
    return f"a {'matching ' if constraints else ''}node with {memory_mb} MiB of memory: {cause}"


def unschedulable_reason_on(node_id: str, node: Node | None, memory_mb: int, constraints: tuple[str, ...]) -> str:
    """Says why the node that a request is pinned to could not take it even if it were empty, or returns "".

    The text completes the phrase "waiting for".
    """
    if node is None:
        return f"node {node_id} to join"
    if not matches(constraints, node):
        return f"node {node_id} to match {_listed(constraints)}"
    if node.state != NodeState.ACTIVE:
        return f"node {node_id} to resume: it is {node.state}"
    if node.memory_mb < memory_mb:
        return f"node {node_id} to have {memory_mb} MiB of memory: it has {node.memory_mb} MiB"
    return ""


def _listed(constraints: tuple[str, ...]) -> str:
    text = " and ".join(constraints)
    return text if len(text) <= _LONGEST_CONSTRAINTS else text[:_LONGEST_CONSTRAINTS] + "..."

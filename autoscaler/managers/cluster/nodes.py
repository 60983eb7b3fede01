"""The cluster's nodes, and which of them suit a request."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from autoscaler.config.constraints import matches
from autoscaler.model.protocol import ContainerRequest, Node, NodeState


@dataclass(frozen=True, slots=True)
class Target:
    only: frozenset[str] | None = None
    """The nodes that will do; None if any will that is not `avoided`, even one that has yet to join."""
    avoided: frozenset[str] = frozenset()
    disfavored: str = ""
    """To be used only if no other node has room."""

    def allows(self, node: str) -> bool:
        return node not in self.avoided if self.only is None else node in self.only


class NoNodeSuits(Exception):
    pass


class Nodes:
    def __init__(self, changed: Callable[[Node], None]) -> None:
        self.known: dict[str, Node] = {}
        self._changed = changed
        self._suitable_by_constraints: dict[tuple[str, ...], frozenset[str]] = {}

    def put(self, node: Node) -> None:
        """Takes news of one node, which may be no news."""
        if node.gone:
            if self.known.pop(node.id, None) is None:
                return
        elif self.known.get(node.id) == node:
            return
        else:
            self.known[node.id] = node
        self._suitable_by_constraints.clear()
        self._changed(node)

    def put_all(self, nodes: Iterable[Node]) -> None:
        """Takes a complete list: any other node is gone."""
        listed = {node.id: node for node in nodes}
        for node in listed.values():
            self.put(node)
        for node_id in self.known.keys() - listed.keys():
            self.put(replace(self.known[node_id], gone=True))

    def target(self, request: ContainerRequest, avoided: frozenset[str]) -> Target:
        """Constraints are judged here, so that they mean the same on every cluster."""
        constraints = request.launch.constraints
        suitable = self._suitable(constraints)
        if request.node:
            if request.node not in suitable:
                raise NoNodeSuits(f"its node, {request.node}, {self._unschedulable_reason(request.node)}")
            return Target(frozenset({request.node}))
        if constraints and not suitable:
            raise NoNodeSuits(f"no node that takes new work matches its constraints ({', '.join(constraints)})")
        if suitable and suitable <= avoided:
            raise NoNodeSuits("every node that suits it is being avoided")
        only = (suitable - avoided if avoided else suitable) if constraints else None
        return Target(only, avoided, request.disfavored_node)

    def can_start_on(self, node_id: str, request: ContainerRequest) -> bool:
        """Whether a worker may start in room that is already held on the node, which may be paused."""
        node = self.known.get(node_id)
        if node is None or node.state == NodeState.DRAINING or request.node not in ("", node_id):
            return False
        return matches(request.launch.constraints, node)

    def _suitable(self, constraints: tuple[str, ...]) -> frozenset[str]:
        if constraints not in self._suitable_by_constraints:
            active = (node for node in self.known.values() if node.state == NodeState.ACTIVE)
            self._suitable_by_constraints[constraints] = frozenset(
                node.id for node in active if matches(constraints, node)
            )
        return self._suitable_by_constraints[constraints]

    def _unschedulable_reason(self, node_id: str) -> str:
        node = self.known.get(node_id)
        if node is None:
            return "is not in the cluster"
        return "does not match its constraints" if node.state == NodeState.ACTIVE else f"is {node.state}"

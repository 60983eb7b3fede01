"""Says why no node could take a request, however much memory came free."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from autoscaler.config.constraints import matches
from autoscaler.model.protocol import Node, NodeState

_LONGEST_CONSTRAINTS = 200


def obstacle_among(
    nodes: Iterable[Node], memory_mb: int, constraints: tuple[str, ...], avoided: Collection[str]
) -> str:
    """Completes "waiting for". Empty if there is no obstacle."""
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


def obstacle_on(node_id: str, node: Node | None, memory_mb: int, constraints: tuple[str, ...]) -> str:
    """The same, for a request that is pinned."""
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

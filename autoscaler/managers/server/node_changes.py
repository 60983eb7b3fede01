"""What an operator's change makes of a node."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from autoscaler.model.errors import Reason, Refused, quoted, suggestion
from autoscaler.model.protocol import Node, NodeChange, NodeUsage

_MOST_LABELS = 100


def changed_node(before: Node | None, change: NodeChange) -> Node:
    node = before or Node(change.id)
    if change.remove:
        return Node(node.id, node.memory_mb, gone=True)
    labels = {**node.labels, **change.set_labels}
    for key in change.remove_labels:
        labels.pop(key, None)
    if len(labels) > max(_MOST_LABELS, len(node.labels)):
        raise Refused(f"a node can have up to {_MOST_LABELS} labels", Reason.LIMIT_EXCEEDED)
    after = replace(
        node,
        memory_mb=change.memory_mb or node.memory_mb,
        labels=labels,
        state=change.state or node.state,
        hostname=change.hostname or node.hostname,
        role=change.role or node.role,
        ip=change.ip or node.ip,
    )
    if change.add and before and after != before:
        message = f"node {quoted(node.id)} already exists, with other values; change it, or remove it first"
        raise Refused(message, Reason.INVALID_ARGUMENT)
    return after


def check_room(node: Node, usage: Iterable[NodeUsage]) -> None:
    used_mb = next(each.used_mb for each in usage if each.id == node.id)
    if used_mb > node.memory_mb:
        message = f"the containers on node {quoted(node.id)} hold {used_mb} MiB; drain it before making it smaller"
        raise Refused(message, Reason.LIMIT_EXCEEDED)


def unknown_node(node_id: str, known: Iterable[str]) -> Refused:
    return Refused(f"unknown node {quoted(node_id)}{suggestion(node_id, list(known))}", Reason.INVALID_ARGUMENT)

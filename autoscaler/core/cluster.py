"""What is known of the manager and its nodes, and the memory cap that follows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from autoscaler.core.profile import Spec
from autoscaler.core.resources import ManagerInfo, Node


class Cluster:
    def __init__(self) -> None:
        self.manager = ManagerInfo(kind="")
        self.nodes: dict[str, Node] = {}
        self._node_sizes: Counter[int] = Counter()

    def update_nodes(self, nodes: Iterable[Node], *, complete: bool) -> None:
        if complete:
            self.nodes.clear()
            self._node_sizes.clear()
        for node in nodes:
            if earlier := self.nodes.pop(node.id, None):
                self._node_sizes -= Counter([earlier.memory_mb])
            if not node.gone:
                self.nodes[node.id] = node
                self._node_sizes[node.memory_mb] += 1

    @property
    def largest_container_mb(self) -> int:
        """0 if unknown. An empty node list, or a node of unknown size, sets no limit."""
        largest_node = 0 if 0 in self._node_sizes else max(self._node_sizes, default=0)
        return min(filter(None, (self.manager.max_memory_mb, largest_node)), default=0)

    def cap_mb(self, spec: Spec) -> int:
        cap = min(spec.max_memory, self.largest_container_mb or spec.max_memory)
        increment = self.manager.increment_mb
        return max(cap - cap % increment, increment)

"""What is known of the manager and its nodes, and the memory cap that follows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from autoscaler.core.errors import InvalidInput, Reason
from autoscaler.core.profile import Spec
from autoscaler.core.resources import ManagerInfo, Node
from autoscaler.core.units import format_size


class Cluster:
    def __init__(self) -> None:
        self.manager = ManagerInfo(kind="")
        self.nodes: dict[str, Node] = {}
        self._node_sizes: Counter[int] = Counter()
        self._largest_node_mb = 0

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
        if self._node_sizes:
            self._largest_node_mb = 0 if 0 in self._node_sizes else max(self._node_sizes)

    @property
    def largest_container_mb(self) -> int:
        """0 if unknown. A node of unknown size sets no limit, and an empty node list leaves the last one."""
        return min(filter(None, (self.manager.max_memory_mb, self._largest_node_mb)), default=0)

    def cap_mb(self, spec: Spec) -> int:
        cap = min(spec.max_memory, self.largest_container_mb or spec.max_memory)
        increment = self.manager.increment_mb or 1
        return max(cap - cap % increment, increment)

    def check_fits(self, spec: Spec, path: str) -> None:
        """Refuses a profile whose workers would get less memory than it asks for."""
        spec.check_fits(path, self.largest_container_mb)
        if spec.memory and spec.memory > (cap_mb := self.cap_mb(spec)):
            raise InvalidInput(
                f"{path}.memory: {format_size(spec.memory)} is above the cap, which is {format_size(cap_mb)} since "
                f"the manager grants multiples of {format_size(self.manager.increment_mb)}; "
                "lower memory or raise max_memory",
                Reason.MEMORY_OVER_CAP,
            )

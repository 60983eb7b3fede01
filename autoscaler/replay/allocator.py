"""Assigns a replay's container requests to nodes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Sequence

from autoscaler.model.protocol import ContainerRequest, Launch, Node
from autoscaler.model.sizes import grown_size_mb


class FirstFitAllocator:
    """Grants each request on the first node with enough free memory. With no nodes, capacity is unlimited."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._free_mb = {node.id: node.memory_mb for node in nodes}
        # Grouped by size, so that a full cluster costs one search for each size, not for each request.
        self._waiting: dict[int, OrderedDict[int, ContainerRequest]] = {}

    def enqueue(self, request: ContainerRequest) -> None:
        self._waiting.setdefault(request.memory_mb, OrderedDict())[request.id] = request

    def withdraw(self, request: ContainerRequest) -> None:
        del self._waiting[request.memory_mb][request.id]

    def release(self, node: str, size_mb: int) -> None:
        if self._free_mb:
            self._free_mb[node] += size_mb

    def grow(self, node: str, size_mb: int, needed_mb: int, launch: Launch) -> int:
        """Enlarges a grant toward `needed_mb`, as far as its cap and its node allow, and returns its size."""
        if not self._free_mb:
            return grown_size_mb(size_mb, needed_mb, launch.growth_factor, launch.growth_cap_mb)
        largest_mb = min(launch.growth_cap_mb, size_mb + self._free_mb[node])
        grown_mb = grown_size_mb(size_mb, needed_mb, launch.growth_factor, largest_mb)
        self._free_mb[node] -= grown_mb - size_mb
        return grown_mb

    def grants(self) -> Iterator[tuple[ContainerRequest, str]]:
        """Yields each waiting request that fits, with its node, and reserves its memory."""
        for size_mb, requests in list(self._waiting.items()):
            while requests and (node := self._take(size_mb)) is not None:
                yield requests.popitem(last=False)[1], node
            if not requests:
                del self._waiting[size_mb]

    def _take(self, size_mb: int) -> str | None:
        for node, free_mb in self._free_mb.items():
            if free_mb >= size_mb:
                self._free_mb[node] -= size_mb
                return node
        return None if self._free_mb else ""

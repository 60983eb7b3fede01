"""Assigns a replay's container requests to nodes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Sequence

from autoscaler.model.protocol import ContainerRequest, Node


class FirstFitAllocator:
    """Grants each request on the first node with enough free memory. With no nodes, capacity is unlimited."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._free_mb = {node.id: node.memory_mb for node in nodes}
        # Grouped by size, so that a full cluster costs one search for each size, not for each request.
        self._waiting: dict[int, OrderedDict[int, ContainerRequest]] = {}

    def enqueue(self, request: ContainerRequest) -> None:
        self._waiting.setdefault(request.memory_mb, OrderedDict())[request.id] = request

    def release(self, request: ContainerRequest, node: str | None) -> None:
        """Frees a granted container's memory, or withdraws a waiting request if `node` is None."""
        if node is None:
            del self._waiting[request.memory_mb][request.id]
        elif self._free_mb:
            self._free_mb[node] += request.memory_mb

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

"""The simulated cluster in real time, to be served over gRPC like any other backend."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import cached_property

from autoscaler.managers.backend import Backend
from autoscaler.managers.simulated.backend import SimulatedCluster
from autoscaler.managers.simulated.clock import Timer
from autoscaler.model.errors import InvalidInput
from autoscaler.model.protocol import Node


class _RunningLoop:
    """A `Clock` that looks up the event loop on first use, so that a backend can be made before its loop runs."""

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    def time(self) -> float:
        return self._loop.time()

    def call_at(self, when: float, callback: Callable[[], object], /) -> Timer:
        return self._loop.call_at(when, callback)


def simulated_backend(nodes: int, node_memory_mb: int) -> Backend:
    """Returns a real-time simulated cluster, whose containers behave as their `SIMULATED_` variables say."""
    if nodes < 1 or node_memory_mb < 1:
        raise InvalidInput("a simulated cluster needs at least one node, and each node needs memory")
    names = (f"node-{number}" for number in range(nodes))
    return SimulatedCluster(
        _RunningLoop(), (Node(name, node_memory_mb, hostname=name, role="worker") for name in names)
    )

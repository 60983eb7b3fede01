"""The simulated manager as a program. Each line on its input, a number, preempts that many containers at once."""

from __future__ import annotations

import asyncio
import sys

from autoscaler.core.manager_settings import Endpoint
from autoscaler.managers.backend import ContainerKey
from autoscaler.managers.server import serving
from autoscaler.simulation.served import simulated_backend

NODE_MEMORY_MB = 64 * 1024


async def _serve(address: str, nodes: int) -> None:
    async with serving(simulated_backend(nodes, NODE_MEMORY_MB), Endpoint(address)) as manager:
        print("Serving", flush=True)
        registry = manager.front.registry
        while line := await asyncio.to_thread(sys.stdin.readline):
            (application,) = registry.applications.values()
            for container_id in list(application.live)[: int(line)]:
                registry.disrupt(ContainerKey(application.id, container_id), preempt=True)


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1], int(sys.argv[2])))

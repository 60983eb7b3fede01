"""Serves the simulated manager in a process of its own.

Each line on stdin is a number of containers to preempt at once. The program prints a line when the controller has
requested that many replacements.
"""

from __future__ import annotations

import asyncio
import sys
from functools import partial
from itertools import islice

from autoscaler._util.gc import collect_garbage_seldom
from autoscaler.managers.backend import ContainerKey
from autoscaler.managers.server.applications import Application
from autoscaler.managers.server.serve import serving
from autoscaler.managers.simulated.served import simulated_backend
from autoscaler.model.endpoint import Endpoint
from benchmarks.large_service import TIMEOUT_SECONDS

NODE_MEMORY_MB = 64 * 1024


async def _serve(address: str, nodes: int) -> None:
    async with serving(simulated_backend(nodes, NODE_MEMORY_MB), Endpoint(address)) as manager:
        print("Serving", flush=True)
        table = manager.servicer.table
        while line := await asyncio.to_thread(sys.stdin.readline):
            (application,) = table.applications.values()
            goal = application.last_container_id + int(line)
            for container_id in list(islice(application.live, int(line))):
                table.disrupt(ContainerKey(application.id, container_id), preempt=True)
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await manager.servicer.until(partial(_was_requested, application, goal))
            print("Asked for again", flush=True)


def _was_requested(application: Application, container_id: int) -> bool:
    return application.last_container_id >= container_id


if __name__ == "__main__":
    collect_garbage_seldom()  # As `autoscaler manager` does.
    asyncio.run(_serve(sys.argv[1], int(sys.argv[2])))

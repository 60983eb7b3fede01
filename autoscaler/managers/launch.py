"""Turns a granted request into a command line and an environment, the same way on every backend."""

from __future__ import annotations

from autoscaler.model.protocol import ContainerRequest


def heap_mb(memory_mb: int, heap_fraction: float) -> int:
    return max(1, int(memory_mb * heap_fraction))


def command_line(request: ContainerRequest, granted_mb: int) -> list[str]:
    """Returns the worker's arguments, with `{memory_mb}` and `{heap_mb}` filled in from the granted size."""
    heap = str(heap_mb(granted_mb, request.launch.heap_fraction))
    return [
        argument.replace("{memory_mb}", str(granted_mb)).replace("{heap_mb}", heap)
        for argument in request.launch.command
    ]


def environment(request: ContainerRequest, granted_mb: int, node: str, port: int = 0) -> dict[str, str]:
    """Returns the profile's variables and the `AUTOSCALER_` ones. `port` is 0 if the worker needs none."""
    return {
        **request.launch.env,
        "AUTOSCALER_PROFILE": request.launch.profile,
        "AUTOSCALER_WORKER_ID": request.worker,
        "AUTOSCALER_WORKER_INDEX": str(request.index),
        "AUTOSCALER_WORKER_COUNT": str(request.launch.worker_count),
        "AUTOSCALER_ATTEMPT": str(request.attempt),
        "AUTOSCALER_MEMORY_MB": str(granted_mb),
        "AUTOSCALER_NODE": node,
        **({"AUTOSCALER_PORT": str(port)} if port else {}),
    }

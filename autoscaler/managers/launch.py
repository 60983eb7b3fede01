"""Turns a granted request into a command line and an environment, the same way on every backend."""

from __future__ import annotations

from autoscaler.model.protocol import ContainerRequest
from autoscaler.model.sizes import fill_in_sizes


def command_line(request: ContainerRequest, granted_mb: int) -> list[str]:
    """Returns the worker's arguments, with `{memory_mb}` and `{heap_mb}` filled in from the granted size."""
    return [fill_in_sizes(argument, granted_mb, request.launch.heap_fraction) for argument in request.launch.command]


def environment(request: ContainerRequest, granted_mb: int, node: str, port: int = 0) -> dict[str, str]:
    """Returns the profile's variables and the `AUTOSCALER_` ones. `port` is 0 if the worker needs none."""
    launch = request.launch
    return {
        **launch.env,
        **{name: fill_in_sizes(text, granted_mb, launch.heap_fraction) for name, text in launch.env_template.items()},
        "AUTOSCALER_PROFILE": launch.profile,
        "AUTOSCALER_WORKER_ID": request.worker,
        "AUTOSCALER_WORKER_INDEX": str(request.index),
        "AUTOSCALER_WORKER_COUNT": str(launch.worker_count),
        "AUTOSCALER_ATTEMPT": str(request.attempt),
        "AUTOSCALER_MEMORY_MB": str(granted_mb),
        "AUTOSCALER_NODE": node,
        **({"AUTOSCALER_PORT": str(port)} if port else {}),
    }

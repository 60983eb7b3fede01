"""What a simulated container does, in place of running its command."""

from __future__ import annotations

import math
from dataclasses import dataclass

from autoscaler.model.protocol import ContainerRequest


@dataclass(frozen=True, slots=True)
class Behaviour:
    seconds: float = math.inf
    exit_code: int = 0
    memory_mb: int = 0
    """The memory that the container needs, and so its peak. If it is granted less, it grows or runs out."""
    output: str = ""
    last_words: str = ""
    """The end of its stderr, however it exits."""
    ignores_sigterm: bool = False
    seconds_to_launch: float = 0.0
    seconds_to_fill_memory: float = 0.0
    seconds_to_stop: float = 0.0


_ORDINARY = Behaviour()
_VARIABLES = {f"SIMULATED_{name}" for name in ("SECONDS", "EXIT_CODE", "MEMORY_MB", "OUTPUT", "IGNORES_SIGTERM")}


def from_environment(request: ContainerRequest, node: str) -> Behaviour:
    """Reads a behaviour from the request's `SIMULATED_` variables. Raises ValueError, naming any that is malformed."""
    env = request.launch.env
    if _VARIABLES.isdisjoint(env):
        return _ORDINARY

    def number(name: str, default: float, at_most: float) -> float:
        try:
            value = float(env.get(name, default))
        except ValueError:
            value = math.nan
        if not 0 <= value <= at_most:
            raise ValueError(f"{name} must be a number from 0 to {at_most}")
        return value

    return Behaviour(
        seconds=number("SIMULATED_SECONDS", math.inf, math.inf),
        exit_code=int(number("SIMULATED_EXIT_CODE", 0, 255)),
        memory_mb=int(number("SIMULATED_MEMORY_MB", 0, 1024**3)),
        output=env.get("SIMULATED_OUTPUT", ""),
        ignores_sigterm=env.get("SIMULATED_IGNORES_SIGTERM", "").lower() not in ("", "0", "false", "no"),
    )

"""The pool and the cluster that a seed picks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random

from autoscaler.core.profile import Definition, Profile, Spec, resolve
from autoscaler.core.resources import Node

MOST_WORKERS = 6


@dataclass(frozen=True)
class Scenario:
    definitions: Mapping[str, Definition]
    nodes: Sequence[Node]
    increment_mb: int
    lease: float
    seconds: float
    """How long commands and faults keep coming."""

    def lowest_cap_mb(self, spec: Spec) -> int:
        """The memory cap if only the smallest node is left."""
        cap_mb = min(spec.max_memory, *(node.memory_mb for node in self.nodes))
        return cap_mb - cap_mb % self.increment_mb


def pick_scenario(random: Random) -> Scenario:
    names = ("etl", "web", "ml")[: random.choice((1, 1, 2, 3))]
    return Scenario(
        definitions=resolve({name: _pick_profile(random) for name in names}),
        nodes=[Node(f"node-{number}", random.choice((2048, 3000, 8192))) for number in range(random.randint(1, 4))],
        increment_mb=random.choice((1, 128, 512)),
        lease=random.choice((0, 20, 20, 600)),
        seconds=random.uniform(20, 80),
    )


def _pick_profile(random: Random) -> Profile:
    return Profile(
        ["work"],
        workers=random.randint(0, MOST_WORKERS),
        memory=random.choice((200, 256, 512)),
        max_memory=random.choice((600, 2048, 65_536)),
        memory_factor=random.choice((1.5, 2)),
        indexed=random.random() < 0.3,
        restart="always" if random.random() < 0.4 else "on-failure",
        max_failures=random.choice((1, 3, 10)),
        health="report" if random.random() < 0.3 else "running",
        ready_after=random.choice((0, 0, 2)),
        start_timeout=random.choice((10, 30)),
        allocation_timeout=random.choice((None, None, 15)),
        grace=random.choice((0, 2, 10)),
        drain_timeout=random.choice((0, 5, 20)),
    )

"""Finds the nodes on which different workers keep failing while others succeed elsewhere."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from cachetools import LRUCache, TTLCache

AVOID_SECONDS = 300.0
_FAILURES_TO_AVOID = 3
_WORKERS_TO_AVOID = 2
_REMEMBERED = 10_000
_GOOD_NODES = 64
"""Good nodes kept for each profile. A bad node counts as good until a worker fails there, so keep many."""


class NodeAvoidance:
    """Tracks failures by node. An avoided node gets no new containers for `AVOID_SECONDS`."""

    def __init__(self) -> None:
        self._now = 0.0
        self._failed_workers: TTLCache[str, list[str], float] = self._expiring()
        self._avoided_until: TTLCache[str, float, float] = self._expiring()
        # For each profile, the nodes on which its workers recently started and have not failed since.
        self._good_nodes: LRUCache[str, dict[str, None]] = LRUCache(_REMEMBERED)
        self._latest: tuple[str, dict[str, None]] | None = None
        self._last_expiry = -math.inf  # Lets a step skip the caches, which are slow even when empty.

    def _expiring(self) -> TTLCache[str, Any, float]:
        return TTLCache(_REMEMBERED, AVOID_SECONDS, timer=lambda: self._now)

    def record_running(self, profile: str, node: str) -> None:
        good = self._good_nodes_of(profile)
        if node not in good:
            good[node] = None
            if len(good) > _GOOD_NODES:
                del good[next(iter(good))]

    def _good_nodes_of(self, profile: str) -> dict[str, None]:
        # Consecutive starts are mostly of one profile, so remembering the last saves a slow cache lookup.
        if self._latest is None or self._latest[0] != profile:
            self._latest = profile, self._good_nodes.setdefault(profile, {})
        return self._latest[1]

    def record_completed(self, node: str) -> None:
        self._failed_workers.pop(node, None)

    def record_failure(self, profile: str, worker: str, node: str, now: float) -> bool:
        """Counts a failure, and returns whether the node is now avoided because of it."""
        self._now = now
        self._good_nodes_of(profile).pop(node, None)
        workers = self._failed_workers[node] = [*self._failed_workers.get(node, [])[-20:], worker]
        if (
            node in self._avoided_until
            or len(workers) < _FAILURES_TO_AVOID
            or len(set(workers)) < _WORKERS_TO_AVOID
            or all(good in self._failed_workers for good in self._good_nodes[profile])
        ):
            return False
        self._avoided_until[node] = now + AVOID_SECONDS
        self._last_expiry = max(self._last_expiry, now + AVOID_SECONDS)
        return True

    def avoided(self, nodes: Collection[str], now: float) -> frozenset[str]:
        """Returns the nodes to avoid, or none if that would be all of `nodes`."""
        self._now = now
        if now > self._last_expiry:
            return frozenset()
        avoided = frozenset(node for node in self._avoided_until if node in nodes)
        return avoided if len(avoided) < len(nodes) else frozenset()

    def next_expiry(self, now: float) -> float | None:
        self._now = now
        return None if now > self._last_expiry else min(self._avoided_until.values(), default=None)

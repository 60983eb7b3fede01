"""Limits how many requests wait in the manager. Each must be withdrawn one by one, so a long queue is slow to stop."""

from __future__ import annotations

import math

from autoscaler.core.state.cluster import Cluster
from autoscaler.core.state.ledger import Ledger, ProfileState, WorkerState

MOST_WAITING_REQUESTS = 10_000


class RequestLimit:
    """Lets a pool have `most` waiting requests, or as many as its nodes could hold. The other workers wait in the core.

    Each profile may also have an equal share of `most`, so that one whose requests cannot be met does not block others.
    """

    def __init__(self, ledger: Ledger, cluster: Cluster) -> None:
        self.most = MOST_WAITING_REQUESTS
        self._ledger = ledger
        self._cluster = cluster
        self._waiting: dict[ProfileState, int] = {}
        self._total = 0

    def recount(self, profile: ProfileState) -> None:
        waiting = profile.counts[WorkerState.PENDING]
        self._total += waiting - self._waiting.pop(profile, 0)
        if waiting:
            self._waiting[profile] = waiting

    def allowance(self, profile: ProfileState, wanted: int) -> int:
        """Returns how many of the `wanted` new requests the profile may make now."""
        spec = profile.launch_spec
        # A gang needs all its requests at once, and a per-node worker waits for no other.
        if wanted <= self.most - self._total or spec.gang != "none" or spec.per_node:
            return wanted
        share = math.ceil(self.most / max(1, len(self._ledger.profiles))) - profile.counts[WorkerState.PENDING]
        size_mb = max(1, spec.initial_mb(self._cluster.cap_mb(spec)))
        fitting = self._cluster.total_mb(spec.constraints) // size_mb - len(self._ledger.owners)
        return min(wanted, max(0, self.most - self._total, share, fitting))

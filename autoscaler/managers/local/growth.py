"""Grows running containers in place, and keeps each one's enforced limit at the most that it could grow to.

A limit that was raised only once it had been reached would come too late: cgroup v1 kills the process, or fails its
`read` with EFAULT. So the limit stays ahead, and the size that the node has granted follows the samples.
"""

from __future__ import annotations

from collections.abc import Callable

from autoscaler.managers.backend import ContainerKey
from autoscaler.managers.scheduler.scheduler import Grant, Scheduler
from autoscaler.model.protocol import ContainerStatus, Launch


class GrowingContainers:
    """The running containers that may grow. `set_limit` changes the enforced limit of one, in MiB."""

    def __init__(self, scheduler: Scheduler, set_limit: Callable[[ContainerKey, int], None]) -> None:
        self._scheduler = scheduler
        self._set_limit = set_limit
        self._launches: dict[ContainerKey, Launch] = {}

    def __bool__(self) -> bool:
        return bool(self._launches)

    def first_limit_mb(self, grant: Grant, launch: Launch) -> int:
        """Returns the limit with which a container starts. That is its size, unless it may grow."""
        return self._scheduler.largest_size_mb(grant.key, launch.growth_cap_mb)

    def add(self, key: ContainerKey, launch: Launch) -> None:
        if launch.growth_cap_mb:
            self._launches[key] = launch

    def remove(self, key: ContainerKey) -> None:
        self._launches.pop(key, None)

    def grow(self, key: ContainerKey, status: ContainerStatus, peak_mb: int) -> ContainerStatus:
        """Grows a container whose peak is above its size, and returns its new status. Otherwise returns `status`."""
        launch = self._launches.get(key)
        if launch is None or peak_mb <= status.memory_mb:
            return status
        size_mb = self._scheduler.grow(key, peak_mb, launch.growth_factor, launch.growth_cap_mb)
        return status.grown_to(size_mb) if size_mb > status.memory_mb else status

    def update_limits(self) -> None:
        """Brings the limits up to date, after any change to a node's free memory."""
        for key, launch in self._launches.items():
            self._set_limit(key, self._scheduler.largest_size_mb(key, launch.growth_cap_mb))

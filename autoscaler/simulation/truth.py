"""What really ran on the cluster, and the checks that need nothing else."""

from __future__ import annotations

from autoscaler.core.profile import Spec
from autoscaler.core.resources import ContainerExit
from autoscaler.simulation.cluster import SimulatedContainer, Witness
from autoscaler.simulation.disk import Disk
from autoscaler.simulation.world import Violation, World


class Truth(Witness):
    """It outlives every manager. Containers go by id."""

    def __init__(self, world: World, disk: Disk) -> None:
        self.live: dict[int, SimulatedContainer] = {}
        self.exits: dict[int, ContainerExit] = {}
        self.latest: dict[str, SimulatedContainer] = {}
        """Each worker's latest container."""
        self.specs: dict[str, Spec] = {}
        """Each profile's settings at its latest request."""
        self._world = world
        self._disk = disk

    def requested(self, container: SimulatedContainer) -> None:
        request = container.request
        name = request.worker
        self._trace(container, f"is asked for: attempt {request.attempt}, {request.memory_mb} MiB")
        if not self._disk.holds(request):
            raise Violation("nothing runs that the store does not know", f"container {request.id} of {name}")
        if request.id in self.live or request.id in self.exits:
            raise Violation("a container runs once", f"container {request.id} of {name}")
        if earlier := self.latest.get(name):
            if earlier.request.id in self.live:
                raise Violation("a worker has one container", f"{name} has {earlier.request.id} and {request.id}")
            if earlier.request.attempt >= request.attempt:
                raise Violation("attempts never repeat", f"{name} has attempt {request.attempt} again")
        self.live[request.id] = self.latest[name] = container

    def started(self, container: SimulatedContainer) -> None:
        self._trace(container, f"runs on {container.node}")

    def ended(self, container: SimulatedContainer, exit: ContainerExit) -> None:
        self._trace(container, f"ends with status {int(exit.status)}")
        del self.live[container.request.id]
        self.exits[container.request.id] = exit

    def _trace(self, container: SimulatedContainer, news: str) -> None:
        self._world.trace("cluster", "container %d of %s %s", container.request.id, container.request.worker, news)

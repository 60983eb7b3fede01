"""Records what really ran on the cluster, and makes the checks that need no state of the controller's."""

from __future__ import annotations

from autoscaler.config.constraints import matches
from autoscaler.managers.simulated.backend import ContainerHooks, SimulatedContainer
from autoscaler.model.protocol import ContainerExit, ContainerRequest, Node, NodeState
from autoscaler.simulation.fakes.disk import Disk
from autoscaler.simulation.scenario import HEALTH, HEAP_MB, RELEASE
from autoscaler.simulation.world import Violation, World


class GroundTruth(ContainerHooks):
    """The history of every container, by id. It survives restarts of the manager."""

    def __init__(self, world: World, disk: Disk) -> None:
        self.live: dict[int, SimulatedContainer] = {}
        self.exits: dict[int, ContainerExit] = {}
        self.granted: set[int] = set()
        self.growths: dict[int, list[int]] = {}
        """The size after each growth of each container that has grown."""
        self.started_at: dict[int, float] = {}
        self.once_healthy: set[int] = set()
        self.first_unhealthy_at: dict[int, float] = {}
        """When each container first said that it was unhealthy."""
        self._attempts: dict[str, int] = {}
        self._versions: dict[int, int] = {}
        self._world = world
        self._disk = disk

    def requested(self, container: SimulatedContainer) -> None:
        request = container.request
        name = request.worker
        what = "a placeholder" if request.placeholder else f"attempt {request.attempt}, {request.launch.env[RELEASE]}"
        self._trace(container, f"is asked for: {what}, {request.memory_mb} MiB")
        if not (stored := self._disk.stored(request)):
            raise Violation("nothing runs that the store does not know", f"container {request.id} of {name}")
        if request.id in self.live or request.id in self.exits:
            raise Violation("a container runs once", f"container {request.id} of {name}")
        if not request.placeholder:
            self._versions[request.id] = stored.get("version", 1)
            self._check_overlap(request)
            if self._attempts.get(name, 0) >= request.attempt:
                raise Violation("attempts never repeat", f"{name} has attempt {request.attempt} again")
            self._attempts[name] = request.attempt
        self.live[request.id] = container

    def _check_overlap(self, request: ContainerRequest) -> None:
        name, versions = request.worker, self._versions
        others = [key for key, each in self.live.items() if key in versions and each.request.worker == name]
        if len(others) > 1 or any(versions[key] == versions[request.id] for key in others):
            raise Violation("a worker has one process, or two of different versions", f"{name}: {others}, {request.id}")

    def placed(self, container: SimulatedContainer, node: Node) -> None:
        request = container.request
        self.granted.add(request.id)
        # A paused node keeps its containers, so a worker may still take over a placeholder's capacity there.
        is_open = node.state == NodeState.ACTIVE or (node.state == NodeState.PAUSED and request.replaces)
        if not (is_open and request.node in ("", node.id) and matches(request.launch.constraints, node)):
            raise Violation("nothing is placed on a node that cannot take it", f"{request.worker} on {node.id}")
        self._check_promises(node)

    def grown(self, container: SimulatedContainer, node: Node) -> None:
        request = container.request
        self._trace(container, f"grows to {container.memory_mb} MiB")
        self.growths.setdefault(request.id, []).append(container.memory_mb)
        if container.memory_mb > request.launch.growth_cap_mb:
            raise Violation("nothing grows beyond its cap", f"{request.worker} has {container.memory_mb} MiB")
        self._check_promises(node)

    def _check_promises(self, node: Node) -> None:
        promised_mb = sum(each.memory_mb for each in self.live.values() if each.node == node.id)
        if promised_mb > node.memory_mb:
            detail = f"{node.id} has {node.memory_mb} MiB, and its containers {promised_mb}"
            raise Violation("no node promises more than it has", detail)

    def started(self, container: SimulatedContainer) -> None:
        self._trace(container, f"runs on {container.node}")
        self.started_at[container.request.id] = self._world.clock.now
        launch = container.request.launch
        if HEAP_MB in launch.env and launch.env[HEAP_MB] != str(int(container.memory_mb * launch.heap_fraction)):
            detail = f"{container.request.worker} has {launch.env[HEAP_MB]} of {container.memory_mb} MiB"
            raise Violation("a heap is sized for its container", detail)
        if container.request.launch.env[HEALTH] == "running":
            self.once_healthy.add(container.request.id)

    def reported(self, container: SimulatedContainer, healthy: bool) -> None:
        if healthy:
            self.once_healthy.add(container.request.id)
        else:
            self.first_unhealthy_at.setdefault(container.request.id, self._world.clock.now)

    def ended(self, container: SimulatedContainer, exit: ContainerExit) -> None:
        self._trace(container, f"ends with status {int(exit.status)}")
        del self.live[container.request.id]
        self.exits[container.request.id] = exit

    def _trace(self, container: SimulatedContainer, message: str) -> None:
        self._world.trace("cluster", "container %d of %s %s", container.request.id, container.request.worker, message)

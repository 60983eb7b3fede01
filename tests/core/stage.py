"""A harness for pools with several profiles, and with workers that have two containers. Containers go by request."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from autoscaler.config.inheritance import resolve
from autoscaler.config.profile import Profile
from autoscaler.core import views
from autoscaler.core.commands import Receipt, UpdateProfiles, WorkerHeartbeat
from autoscaler.core.state.effects import Effects
from autoscaler.model.protocol import (
    Capability,
    ContainerExit,
    ContainerRequest,
    ContainerState,
    ContainerStatus,
    ExitStatus,
    ManagerInfo,
    Node,
)
from tests.core.harness import NODES, Harness

FIXED = ManagerInfo("test", capabilities=frozenset(Capability) - {Capability.IMAGES_ONLY})
ELASTIC = ManagerInfo("test", capabilities=FIXED.capabilities - {Capability.OWN_NODES})


class Stage(Harness):
    """A version is named by its command, from `v1`. If `crashing`, the controller restarts after every step."""

    def __init__(
        self, *, manager: ManagerInfo = ELASTIC, nodes: Iterable[Node] = NODES, crashing: bool = False, **settings
    ) -> None:
        self.crashing = crashing
        self.health: dict[int, bool] = {}
        super().__init__(manager=manager, nodes=nodes, **{"command": ["v1"], **settings})

    def update(self, version: str = "v1", profile: str = "etl", **settings) -> Receipt:
        definitions = resolve({profile: Profile(**{**self.settings, "command": [version], **settings})})
        receipt = self.execute(UpdateProfiles(definitions))[0]
        self._step_taken()
        return receipt

    def _step_taken(self) -> None:
        if self.crashing:
            self.restart()
            for request in self.kept():
                if request.id in self.health:
                    self.execute(WorkerHeartbeat(request.worker, self.health[request.id], attempt=request.attempt))

    def existing(self, version: str = "") -> list[ContainerRequest]:
        return [each for each in self.requests if each.id in self.live and version in ("", *each.launch.command)]

    def kept(self, version: str = "") -> list[ContainerRequest]:
        return [each for each in self.existing(version) if each.id not in self.releases]

    def pending(self) -> list[ContainerRequest]:
        return [each for each in self.kept() if self.live[each.id].state is ContainerState.REQUESTED]

    def stopping(self) -> list[ContainerRequest]:
        return [each for each in self.existing() if each.id in self.releases]

    def healthy(self) -> list[ContainerRequest]:
        return [each for each in self.kept() if self.health.get(each.id)]

    def versions(self) -> list[str]:
        return sorted(each.launch.command[0] for each in self.existing())

    def hosts(self) -> list[str]:
        return sorted(self.live[each.id].node or each.node for each in self.kept())

    def grant(self, *requests: ContainerRequest, node: str = "a") -> None:
        for request in requests:
            reports, place = [], request.node or node
            if held := self.live.pop(request.replaces, None):
                place = held.node
                reports.append(_ended(held, ExitStatus.KILLED_BY_CONTROLLER))
            state = ContainerState.STARTING if request.placeholder else ContainerState.RUNNING
            address = f"{place}:{request.id}" if request.launch.needs_port and not request.placeholder else ""
            self.live[request.id] = ContainerStatus(request.id, state, place, address=address)
            self.observe(*reports, self.live[request.id])
            self._step_taken()

    def tell(self, *requests: ContainerRequest, healthy: bool) -> None:
        for request in requests:
            self.health[request.id] = healthy
            self.execute(WorkerHeartbeat(request.worker, healthy, attempt=request.attempt))
            self._step_taken()

    def serve(self, *requests: ContainerRequest, node: str = "a") -> None:
        for request in requests:
            self.grant(request, node=node)
            if not request.placeholder:
                self.tell(request, healthy=True)

    def finish(self, *requests: ContainerRequest, status: int = ExitStatus.KILLED_BY_CONTROLLER, **details) -> None:
        for request in requests:
            self.observe(_ended(self.live.pop(request.id), status, **details))
            self._step_taken()

    def step(self, node: str = "a") -> bool:
        """Honours one release or request, if there is any."""
        if stopping := self.stopping():
            self.finish(stopping[0])
        elif pending := self.pending():
            self.serve(pending[0], node=node)
        else:
            return False
        return True

    def converge(self, node: str = "a") -> Stage:
        assert any(not self.step(node) for _ in range(1000)), "the pool never comes to rest"
        return self

    def set_node(self, name: str, *, seen: bool = True, **changes) -> Effects | None:
        nodes = {node.id: node for node in self.nodes}
        node = nodes[name] = dataclasses.replace(nodes.get(name, Node(name, NODES[0].memory_mb)), **changes)
        self.nodes = tuple(each for each in nodes.values() if not each.gone)
        return self.observe(nodes=[node]) if seen else None

    def is_ready(self, profile: str = "etl") -> bool:
        return views.is_ready(self.core, profile)


def _ended(report: ContainerStatus, status: int, **details) -> ContainerStatus:
    return dataclasses.replace(report, state=ContainerState.ENDED, exit=ContainerExit(status, **details))


def serving(workers: int, **settings) -> Stage:
    return Stage(**{"workers": workers, "health": "report", **settings}).converge()

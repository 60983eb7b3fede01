"""The ResourceManager, as an application's master sees it. Every call here blocks, and none may overlap."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from autoscaler.managers.yarn.asks import Ask
from autoscaler.managers.yarn.exits import container_exit
from autoscaler.managers.yarn.hadoop.jvm import Java, as_user, hadoop, java, record
from autoscaler.managers.yarn.hadoop.resource_manager import ResourceManager
from autoscaler.model.protocol import ContainerExit, Outcome

# Asks that name their nodes need a priority of their own. They go first, having the fewest places to go.
_PINNED, _ANYWHERE = 1, 2


@dataclass(frozen=True, slots=True)
class Grant:
    id: str
    node: str
    address: str
    """Its NodeManager's HOST:PORT."""
    web_address: str
    memory_mb: int
    ask_id: int = 0
    container: Java = field(default=None, repr=False)
    """None if it lacks the token to start it with."""

    @property
    def host(self) -> str:
        return self.address.rpartition(":")[0]


@dataclass(frozen=True, slots=True)
class HeartbeatResponse:
    grants: list[Grant]
    exits: dict[str, ContainerExit]
    nodes_changed: bool
    new_token: str = field(repr=False)


class Master:
    def __init__(self, manager: ResourceManager, token: str) -> None:
        self.max_mb = self.max_cores = 0
        self.node_tokens = hadoop("yarn.client.api.NMTokenCache")()
        self._manager = manager
        # Hadoop picks a token by its server's address, so each application needs a user of its own.
        self._user = hadoop("security.UserGroupInformation").createRemoteUser(manager.login.name)
        decoded = hadoop("security.token.Token")()
        decoded.decodeFromUrlString(token)
        decoded.setService(hadoop("io.Text")())  # A renewed token is filed under this name, and must replace it.
        self._user.addToken(decoded)
        self._client: Java = None
        self._sent: dict[int, Java] = {}
        self._blacklist: set[str] = set()
        self.unanswered = False
        """Whether the last heartbeat failed. The ResourceManager may take the next for a repeat, and not read it."""

    def register(self) -> list[Grant]:
        """Starts afresh, and returns the containers that the application already has."""
        self.close()
        self._sent, self._blacklist, self.unanswered = {}, set(), False
        self._client = client = hadoop("yarn.client.api.AMRMClient").createAMRMClient()
        client.setNMTokenCache(self.node_tokens)
        client.init(self._manager.configuration)
        as_user(self._user, client.start)
        response = as_user(self._user, lambda: client.registerApplicationMaster("", -1, ""))
        maximum = response.getMaximumResourceCapability()
        self.max_mb, self.max_cores = int(maximum.getMemorySize()), int(maximum.getVirtualCores())
        return [self._grant(container) for container in response.getContainersFromPreviousAttempts()]

    def prepare(self, asks: Collection[Ask], releases: Iterable[str], blacklist: Iterable[str]) -> None:
        """Sets what the next heartbeat says: all the asks that stand, and the containers to give back."""
        for ask_id in self._sent.keys() - {ask.id for ask in asks}:
            self._client.removeContainerRequest(self._sent.pop(ask_id))
        for ask in asks:
            if ask.id not in self._sent:
                request = self._request(ask)
                self._client.addContainerRequest(request)
                self._sent[ask.id] = request
        for container_id in releases:
            self._client.releaseAssignedContainer(record("ContainerId").fromString(container_id))
        names, as_list = set(blacklist), java("util.ArrayList")
        if names != self._blacklist:
            self._client.updateBlacklist(as_list(list(names - self._blacklist)), as_list(list(self._blacklist - names)))
            self._blacklist = names

    def heartbeat(self) -> HeartbeatResponse:
        self.unanswered = True
        response = as_user(self._user, lambda: self._client.allocate(0.0))
        self.unanswered = False
        renewed = response.getAMRMToken() is not None
        return HeartbeatResponse(
            [self._grant(container) for container in response.getAllocatedContainers()],
            {str(each.getContainerId()): exit_of(each) for each in response.getCompletedContainersStatuses()},
            not response.getUpdatedNodes().isEmpty(),
            next(iter(self._user.getTokens())).encodeToUrlString() if renewed else "",
        )

    def unregister(self, outcome: Outcome) -> None:
        status = record("FinalApplicationStatus").valueOf(outcome.name)
        as_user(self._user, lambda: self._client.unregisterApplicationMaster(status, "", ""))

    def close(self) -> None:
        if self._client is not None:
            self._client.stop()

    def _grant(self, container: Java) -> Grant:
        return Grant(
            str(container.getId()),
            self._manager.node_name(container.getNodeId()),
            str(container.getNodeId()),
            container.getNodeHttpAddress(),
            int(container.getResource().getMemorySize()),
            int(container.getAllocationRequestId()),
            None if container.getContainerToken() is None else container,
        )

    def _request(self, ask: Ask) -> Java:
        pinned = bool(ask.nodes)
        return (
            hadoop("yarn.client.api.AMRMClient$ContainerRequest")
            .newBuilder()
            .capability(record("Resource").newInstance(ask.memory_mb, ask.cores))
            .priority(record("Priority").newInstance(_PINNED if pinned else _ANYWHERE))
            .allocationRequestId(ask.id)
            .nodes(java("lang.String")[:](sorted(ask.nodes)))
            .relaxLocality(not pinned)
            .build()
        )


def exit_of(status: Java) -> ContainerExit:
    return container_exit(int(status.getExitStatus()), status.getDiagnostics() or "")

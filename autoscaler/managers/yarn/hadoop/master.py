"""The application master's client for the ResourceManager."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from autoscaler.managers.yarn.asks import Ask
from autoscaler.managers.yarn.exits import container_exit
from autoscaler.managers.yarn.hadoop.jvm import Java, as_user, hadoop, java, record
from autoscaler.managers.yarn.hadoop.resource_manager import ResourceManager
from autoscaler.model.protocol import ContainerExit, Outcome

# YARN needs a separate priority for asks that name their nodes. They go first, because fewer nodes can take them.
_PINNED, _ANYWHERE = 1, 2


@dataclass(frozen=True, slots=True)
class Grant:
    """A container that YARN has allocated."""

    id: str
    node: str
    address: str
    """The HOST:PORT of the container's NodeManager."""
    web_address: str
    memory_mb: int
    ask_id: int = 0
    container: Java = field(default=None, repr=False)
    """Java's `Container`, or None if we lack the token that is needed to start it."""

    @property
    def host(self) -> str:
        return self.address.rpartition(":")[0]


@dataclass(frozen=True, slots=True)
class HeartbeatResponse:
    grants: list[Grant]
    exits: dict[str, ContainerExit]
    nodes_changed: bool
    new_token: str = field(repr=False)
    """The application master's renewed token, or empty if it is unchanged."""


class Master:
    """Wraps one application's `AMRMClient`. Its methods block, and calls must not overlap."""

    def __init__(self, manager: ResourceManager, token: str) -> None:
        self.max_mb = self.max_cores = 0
        self.node_tokens = hadoop("yarn.client.api.NMTokenCache")()
        self._manager = manager
        # Hadoop picks a token by its server's address, so each application needs a user of its own.
        self._user = hadoop("security.UserGroupInformation").createRemoteUser(manager.login.name)
        decoded = hadoop("security.token.Token")()
        decoded.decodeFromUrlString(token)
        decoded.setService(hadoop("io.Text")())  # A renewed token has an empty service, and must replace this one.
        self._user.addToken(decoded)
        self._client: Java = None
        self._sent: dict[int, Java] = {}
        self._blacklist: set[str] = set()
        self.unanswered = False
        """Whether the last heartbeat failed. The ResourceManager may then ignore the next as a duplicate."""

    def register(self) -> list[Grant]:
        """Registers with a new client that has no asks, and returns the containers that the application already has."""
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
        """Sets what the next heartbeat sends: all outstanding asks, the containers to release, and the blacklist."""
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

"""What a backend must do. Sessions, retries, leases and streams are the front's work, not its."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from autoscaler.model.protocol import (
    ContainerRequest,
    ContainerStatus,
    ExitStatus,
    ManagerInfo,
    Node,
    NodeUsage,
    Outcome,
    Registration,
)


class ContainerKey(NamedTuple):
    application_id: str
    container_id: int


class LogPiece(NamedTuple):
    data: bytes
    next_offset: int


class Observer(Protocol):
    """Told of every change. A backend may call it from inside any of its own methods."""

    def container_changed(self, application_id: str, report: ContainerStatus) -> None: ...

    def node_changed(self, node: Node) -> None: ...

    def output_written(self, key: ContainerKey) -> None: ...

    def adopted(
        self, registration: Registration, containers: Sequence[tuple[ContainerRequest, ContainerStatus]]
    ) -> None:
        """During `open`: an application that an earlier manager left running."""

    def application_ended(self, application_id: str) -> None: ...


class Backend(ABC):
    """Runs containers. Every method is called on one thread, and must not block it."""

    adopts = False
    """Whether containers can outlive the manager, for its successor in the same folder to adopt."""

    async def connect(self) -> None:
        """Called first, for what takes time."""

    @abstractmethod
    def open(self, observer: Observer) -> ManagerInfo:
        """Get ready, and report each node."""

    async def attach(self, registration: Registration) -> None:
        """Called at each registration, which is answered only when this returns."""

    @abstractmethod
    def request(self, application_id: str, request: ContainerRequest) -> None:
        """Run the container when there is room. Called once for each; report its end exactly once.

        Report the end only when its processes are gone and all its output can be read. The request uses
        constraints, pinning, placeholders and ports only if the backend has those capabilities.
        """

    @abstractmethod
    def stop(self, key: ContainerKey, status: ExitStatus, grace: float) -> None:
        """Cancel a container, or send it SIGTERM and after `grace` SIGKILL; it then ends with `status`.

        Called only before its end is reported. A later call may shorten the grace, but the first status holds.
        """

    def forget(self, key: ContainerKey) -> None:
        """The controller has stored the container's end."""

    def finish(self, application_id: str, outcome: Outcome) -> None:
        """The application has ended, and each of its containers has been told to stop. The first outcome holds."""

    async def finished(self, application_id: str) -> None:
        """Returns once nothing is left of an application that has ended."""

    @abstractmethod
    def avoid(self, application_id: str, nodes: frozenset[str]) -> None:
        """Place none of the application's containers on these nodes, until the next call."""

    @abstractmethod
    def read_log(self, key: ContainerKey, stderr: bool, offset: int, limit: int) -> LogPiece:
        """Up to `limit` bytes from `offset`, or from the oldest byte still kept. Empty if there are none."""

    async def fetch_output(self, key: ContainerKey) -> None:
        """If output is kept elsewhere, bring `read_log` up to date. Container 0 stands for all of them."""

    async def follow_output(self, key: ContainerKey) -> None:
        """Likewise, again and again until cancelled."""

    def put_node(self, node: Node) -> None:
        """With OWN_NODES: add or replace a node, and report it. If it is `gone`, kill its containers as ABORTED."""
        raise NotImplementedError

    def usage(self) -> list[NodeUsage]:
        """With OWN_NODES: each node's memory, with what is used summed afresh from the live containers."""
        raise NotImplementedError

    async def disconnect(self, *, vacate: bool) -> None:
        """Called before `close`, also if `connect` failed. With `vacate`, end every application."""

    @abstractmethod
    def close(self) -> None:
        """Give back whatever the backend holds. Unless it `adopts`, every container has ended by now."""

"""What a backend must do. Sessions, retries, leases and streams are the front's work, not its."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

from autoscaler.core.resources import ContainerReport, ContainerRequest, ExitStatus, ManagerInfo, Node, NodeUsage


class ContainerKey(NamedTuple):
    application_id: str
    container_id: int


class LogPiece(NamedTuple):
    data: bytes
    next_offset: int


class Observer(Protocol):
    """Told of every change. A backend may call it from inside any of its own methods."""

    def container_changed(self, application_id: str, report: ContainerReport) -> None: ...

    def node_changed(self, node: Node) -> None: ...

    def output_written(self, key: ContainerKey) -> None: ...


class Backend(ABC):
    """Runs containers. Every method is called on one thread, and must not wait."""

    @abstractmethod
    def open(self, observer: Observer) -> ManagerInfo:
        """Get ready, and report each node."""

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

    @abstractmethod
    def avoid(self, application_id: str, nodes: frozenset[str]) -> None:
        """Place none of the application's containers on these nodes, until the next call."""

    @abstractmethod
    def read_log(self, key: ContainerKey, stderr: bool, offset: int, limit: int) -> LogPiece:
        """Up to `limit` bytes from `offset`, or from the oldest byte still kept. Empty if there are none."""

    def put_node(self, node: Node) -> None:
        """With OWN_NODES: add or replace a node, and report it. If it is `gone`, kill its containers as ABORTED."""
        raise NotImplementedError

    def usage(self) -> list[NodeUsage]:
        """With OWN_NODES: each node's memory, with what is used summed afresh from the live containers."""
        raise NotImplementedError

    @abstractmethod
    def close(self) -> None:
        """Give back whatever the backend holds. Every container has ended by now."""

"""What a cluster's driver must do. Records, retries, pacing, placement rules and log files are not its work."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from autoscaler.managers.cluster.handles import ApplicationRecord, ContainerHandle, LivenessLease
from autoscaler.managers.cluster.nodes import Nodes, Target
from autoscaler.model.protocol import ManagerInfo, Outcome

WORKER_PORTS = range(20_000, 32_768)
"""For a cluster that hands out no ports. These lie below the range from which Linux picks for outgoing connections."""


class ClusterBusy(Exception):
    """The cluster cannot be reached, or asks us to slow down. Every call waits, and this one is made again."""

    def __init__(self, reason: str, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class RetryLater(Exception):
    """The cluster refuses this call for now, as a full quota does. Others of its kind wait with it."""


class CannotLaunch(Exception):
    """The container can never start as it was asked for. This counts as its worker's failure."""


class Output(NamedTuple):
    data: bytes
    cursor: str


class ApplicationListing(NamedTuple):
    """An application as the cluster shows it, whichever manager it has."""

    id: str
    pool: str
    liveness: LivenessLease
    containers: int
    version: str = ""
    """The driver's own, such as the revision of the object that holds the mark."""


class ApplicationSession(ABC):
    """One application's hold on the cluster. It tells each `ContainerHandle` what becomes of it, on the event loop.

    Calls for one slot never overlap, bar `read_output`. A call that raises, or that a crash cuts short, may have taken
    effect and may be made again. Each needs a time limit of its own, since only a few run at once. Text in errors
    reaches users, so it must hold no environment values.
    """

    @abstractmethod
    async def submit(self, handle: ContainerHandle, target: Target) -> None:
        """Ask for the container, and run it once granted. For a placeholder, hold the room and run nothing."""

    @abstractmethod
    async def retarget(self, handle: ContainerHandle, target: Target) -> None:
        """Aim an ungranted slot at `target`, unless it is. If it cannot move, end it: KILLED_BY_MANAGER."""

    @abstractmethod
    async def start_held(self, handle: ContainerHandle) -> None:
        """The slot was a granted placeholder, and `handle.request` is now the worker to run in its room."""

    @abstractmethod
    async def stop(self, handle: ContainerHandle, grace: float) -> None:
        """Cancel it, or send SIGTERM, and SIGKILL after `grace`. End the slot once it is gone, or if it never came.

        This must not wait out the grace. If the slot outlasts it, the call is made again with none.
        """

    @abstractmethod
    async def read_output(self, handle: ContainerHandle, stderr: bool, cursor: str, most: int) -> Output:
        """All that follows `cursor`, which is empty at first; of more than `most` bytes, the last ones will do."""

    @abstractmethod
    async def remove(self, handle: ContainerHandle) -> None:
        """Delete whatever is left of an ended slot. Its exit is on disk, and its output has been read."""

    async def renew(self) -> None:  # noqa: B027
        """Write `application.liveness()` over the lease on the cluster. If that is gone, call `application.lost`.

        Only for a `LeasingDriver`. It is called every few seconds, and never once `finish` has been.
        """

    @abstractmethod
    async def finish(self, outcome: Outcome) -> None:
        """End the application, and leave nothing of it on the cluster. Every slot has been removed."""

    @abstractmethod
    async def close(self) -> None:
        """Stop watching. Unless `finish` came first, the containers run on for the next manager to adopt."""


class Driver(ABC):
    """Its coroutines run on the server's event loop, so blocking calls belong on other threads."""

    fixed_by_placeholder: tuple[str, ...] = ("profile", "cores", "needs_port", "image", "resources")
    """The fields of `Launch` that cannot change once room is granted. A worker that differs is asked for anew."""

    @abstractmethod
    async def connect(self, nodes: Nodes) -> ManagerInfo:
        """List the nodes, and keep the list current. Any fault raises an `AutoscalerError` within seconds."""

    @abstractmethod
    async def attach(self, application: ApplicationRecord) -> ApplicationSession:
        """Begin the application, or take it up again after a manager's crash. Raise as `connect` does.

        From then on, end each slot that the cluster should have (`handle.submitted`) and has not, and remove the
        application's containers that has no slot. If beginning it fails, leave nothing on the cluster.
        """

    @abstractmethod
    async def close(self) -> None:
        """Called last, also if `connect` failed."""


class LeasingDriver(Driver):
    """For a cluster that would run an application for ever after its manager has gone. `autoscaler cleanup` ends those.

    `attach` writes `application.liveness()` to the cluster before any container. If an application that had
    begun has lost its lease, it calls `application.lost` instead. `finish` removes the mark.
    """

    @abstractmethod
    async def applications(self) -> list[ApplicationListing]:
        """All within reach of its settings, of any pool. One whose lease is gone has `LivenessLease(0, 0)`."""

    @abstractmethod
    async def remove_application(self, seen: ApplicationListing) -> bool:
        """Delete its mark, and then all else of it. If the mark has changed since it was seen, only return False."""

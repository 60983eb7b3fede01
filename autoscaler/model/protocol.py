"""The values that the controller and a resource manager exchange."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from typing import TypeVar, dataclass_transform

Value = TypeVar("Value")


@dataclass_transform(frozen_default=True)
def value_type(cls: type[Value]) -> type[Value]:
    """A dataclass that the type checker keeps frozen. One frozen at run time takes several times as long to make."""
    return dataclass(slots=True, unsafe_hash=True)(cls)


class ExitStatus(IntEnum):
    """YARN's `ContainerExitStatus`. Every backend maps its own exits onto these."""

    SUCCESS = 0
    ABORTED = -100
    DISKS_FAILED = -101
    PREEMPTED = -102
    EXCEEDED_VIRTUAL_MEMORY = -103
    EXCEEDED_PHYSICAL_MEMORY = -104
    KILLED_BY_CONTROLLER = -105
    KILLED_BY_MANAGER = -106
    APPLICATION_ENDED = -107
    KILLED_BY_SCHEDULER = -108
    INVALID = -1000


class ContainerState(IntEnum):
    """A container only moves forward through these, so a late report is easy to tell."""

    REQUESTED = 1
    STARTING = 2
    RUNNING = 3
    ENDED = 4


class Capability(StrEnum):
    DISRUPT = "disrupt"
    PEAK_MEMORY = "peak_memory"
    CONSTRAINTS = "constraints"
    """It reports its nodes, and honours constraints and pinning."""
    PLACEHOLDERS = "placeholders"
    PORTS = "ports"
    SHIPMENTS = "shipments"
    """It brings files and archives to a folder of the worker's own."""
    IMAGES = "images"
    IMAGES_ONLY = "images_only"
    """It runs nothing without an image, and has no default one."""
    RESOURCES = "resources"
    """It grants extended resources, such as GPUs."""
    OWN_NODES = "own_nodes"
    """Its nodes are all the room there is: an operator changes them through it, and it can account for them."""


class NodeState(StrEnum):
    ACTIVE = "active"
    PAUSED = "paused"
    """Keeps its containers, and takes no new ones."""
    DRAINING = "draining"
    """Takes no new containers, and controllers stop those that it has."""


class Outcome(StrEnum):
    """How an application ended, for a cluster that keeps a final status."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    KILLED = "killed"


def worker_name(profile: str, index: int) -> str:
    return f"{profile}-{index}"


@dataclass(frozen=True, slots=True)
class ManagerInfo:
    kind: str
    max_memory_mb: int = 0
    """The largest container allowed; 0 if unknown."""
    increment_mb: int = 1
    capabilities: frozenset[str] = frozenset()
    memory_enforcement: str = ""
    log_location: str = ""


@dataclass(frozen=True, slots=True)
class Node:
    id: str
    memory_mb: int = 0
    labels: Mapping[str, str] = field(default_factory=dict)
    gone: bool = False
    state: str = NodeState.ACTIVE.value
    hostname: str = ""
    role: str = ""
    ip: str = ""


@dataclass(frozen=True, slots=True)
class NodeChange:
    """An operator's change to one node. None leaves a value as it is."""

    id: str
    memory_mb: int | None = None
    set_labels: Mapping[str, str] = field(default_factory=dict)
    remove_labels: tuple[str, ...] = ()
    state: str | None = None
    hostname: str | None = None
    role: str | None = None
    ip: str | None = None
    add: bool = False
    remove: bool = False


@dataclass(frozen=True, slots=True)
class NodeUsage:
    """Used and free memory are counted apart, so that an audit can compare their sum with the total."""

    id: str
    total_mb: int
    used_mb: int
    free_mb: int


@dataclass(frozen=True, slots=True)
class Shipment:
    """Something that a worker finds in its working folder."""

    source: str
    """An absolute path on the manager's machine, or a URL that its cluster can fetch."""
    name: str
    """One path component."""
    archive: bool
    """Whether `source`, a .zip, .tar, .tar.gz or .tgz, is unpacked into a folder called `name`."""


@value_type
class Launch:
    """What the containers of one profile have in common."""

    profile: str
    command: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    cwd: str = ""
    cores: float = 1.0
    heap_fraction: float = 0.8
    grace: float = 30.0
    worker_count: int = 1
    constraints: tuple[str, ...] = ()
    needs_port: bool = False
    """The manager then picks a free TCP port, passes it as AUTOSCALER_PORT, and reports the address."""
    shipments: tuple[Shipment, ...] = ()
    """With any, `cwd` is empty, and the worker starts in a folder of its own that holds them."""
    image: str = ""
    """The container image; empty leaves the choice to the manager's settings."""
    resources: Mapping[str, int] = field(default_factory=dict)
    """Extended resources for each container, by the cluster's names for them. Each amount is at least 1."""


@value_type
class ContainerRequest:
    id: int
    launch: Launch
    index: int
    attempt: int
    memory_mb: int
    disfavored_node: str = ""
    """To be used only if no other node has room."""
    node: str = ""
    """The only node that will do, even if it is being avoided."""
    placeholder: bool = False
    """Holds the memory and runs nothing: once granted, it stays STARTING until it is replaced or stopped."""
    replaces: int = 0
    """A placeholder, which ends and hands its room to this container. Ignored if that one is not held."""

    @property
    def worker(self) -> str:
        return worker_name(self.launch.profile, self.index)


@value_type
class ContainerExit:
    status: int
    """An `ExitStatus` if negative; else the exit code, or 128 plus the signal."""
    raw_code: int | None = None
    diagnostics: str = ""
    out_of_memory: bool | None = None
    """The backend's verdict, which outranks the exit code; None if it cannot tell."""
    peak_mb: int = 0
    stderr_tail: str = ""


@value_type
class ContainerStatus:
    """A container's latest state. It stands alone: earlier reports may never be seen."""

    id: int
    state: ContainerState
    node: str = ""
    memory_mb: int = 0
    waiting_for: str = ""
    native_id: str = ""
    exit: ContainerExit | None = None
    address: str = ""
    """HOST:PORT, if it runs and needs a port."""


@value_type
class WatchBatch:
    """What changed at the manager, or in a snapshot, everything."""

    containers: Sequence[ContainerStatus] = ()
    nodes: Sequence[Node] = ()
    snapshot: bool = False
    last_container_id: int = 0
    """In a snapshot, any id up to this one that is not listed does not exist and never will."""
    cursor: int = 0


@dataclass(frozen=True, slots=True)
class Inventory:
    """One application's containers, with the ended ones not yet forgotten, and all nodes, at one instant."""

    containers: Sequence[ContainerStatus]
    nodes: Sequence[NodeUsage]
    last_container_id: int


@dataclass(frozen=True, slots=True)
class AllocateBatch:
    """A batch of changes for the manager, applied in the order of the fields."""

    avoided_nodes: frozenset[str] = frozenset()
    requests: Sequence[ContainerRequest] = ()
    releases: Sequence[int] = ()
    forgets: Sequence[int] = ()


@dataclass(frozen=True, slots=True)
class Registration:
    application_id: str
    name: str
    epoch: int
    controller_id: str
    lease: float = 0.0
    last_container_id: int = 0
    revive: bool = False


@dataclass(frozen=True, slots=True)
class Session:
    application_id: str
    epoch: int
    incarnation: str


@dataclass(frozen=True, slots=True)
class LogChunk:
    """A piece of a worker's output, which may end in mid-line."""

    container_id: int
    worker: str
    stderr: bool
    data: bytes
    last: bool = False
    """Whether the container's stream ends with this piece."""
    end_offset: int = 0

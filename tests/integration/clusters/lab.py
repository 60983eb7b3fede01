"""What the shared tests need of a real cluster. To add one, write a `Lab` and list its kind in conftest.py."""

import json
from abc import ABC, abstractmethod
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

PATIENCE = 90
"""Seconds. A cluster's daemons share the machine with the test."""


class Container(NamedTuple):
    node: str
    memory_mb: int


class Feature(Enum):
    """What not every lab can stage. A test marked `needs(...)` is deselected for a lab that does not declare it."""

    SEVERAL_NODES = auto()
    """With `node_down`."""
    EVICTION = auto()
    CORDON = auto()
    RESOURCES = auto()
    CLEANUP = auto()
    """The cluster keeps an application whose manager has gone."""


class Lab(ABC):
    """It learns everything from the cluster's own API, never from the product. `pool` is a pool's unique name."""

    kind: str
    features: frozenset[Feature]
    nodes: tuple[str, ...]
    node_mb: int
    """A container of this size fills a node."""
    driver_host = "127.0.0.1"
    """Where workers can reach the test's own process."""
    small_mb = 64
    """Enough for a Python that does nothing, and a size that the cluster does not round."""

    def __init__(self, shared: Path, cluster):
        self.cluster = cluster
        """It has `kill_master`, `kill_node`, and a `start` that brings back whatever is dead."""
        self.shared = shared
        """A folder that workers can write to, at the same path. They can also run `sys.executable`."""
        self.table = {"kind": self.kind}
        """A pool's `[manager]` table."""
        self.environment = {}
        """What a manager needs to find the cluster. The `lab` fixture puts it in the test's own."""
        self.profile_defaults = {}
        """What every profile needs here, such as an image."""

    def profile(self, command, **settings):
        """The keys of a profile, small unless told otherwise."""
        return {"command": list(command), "memory": f"{self.small_mb}MiB", **self.profile_defaults, **settings}

    def pool_file(self, pool, profiles, **manager_keys):
        return "".join(
            f"{key} = {_toml(value)}\n"
            for key, value in {"name": pool, "manager": self.table | manager_keys, "profiles": profiles}.items()
        )

    @abstractmethod
    def containers(self, pool) -> dict[str, Container]:
        """Those that hold room on a node, by the id that a worker's status has as `native_id`."""

    @abstractmethod
    def pending(self, pool) -> int:
        """How many containers are asked for and have no room yet."""

    @abstractmethod
    def leftovers(self, pool) -> list[str]:
        """Whatever the cluster has of the pool, bar history. Empty once the pool has stopped."""

    @abstractmethod
    def rival(self):
        """A context manager. Inside it, more urgent work wants one whole node, and the scheduler preempts for it."""

    @abstractmethod
    def unstartable(self) -> tuple[dict, str]:
        """Profile keys with which the cluster cannot start a container, and a regular expression for its own reason."""

    @abstractmethod
    def only(self, node) -> str:
        """A constraint, other than on the id, that this node alone meets."""

    def listening_host(self, node):
        """What a worker on that node binds, so that a probe of its address reaches it."""
        return "127.0.0.1"

    @contextmanager
    def master_down(self):
        """Inside it, the cluster's master is dead, and containers run on."""
        self.cluster.kill_master()
        try:
            yield
        finally:
            self.cluster.start()

    @contextmanager
    def node_down(self, node):
        """Inside it, the node and its containers are dead, and have not told the cluster."""
        self.cluster.kill_node(node)
        try:
            yield
        finally:
            self.cluster.start()

    def evicted(self, native_id, node):
        """A context manager. It evicts that container, or drains its node; either sends SIGTERM. A node stays free."""
        raise NotImplementedError(Feature.EVICTION)

    def cordoned(self, node):
        """A context manager. Inside it, the node keeps its containers and takes no others."""
        raise NotImplementedError(Feature.CORDON)

    def offering(self, resource, amount):
        """A context manager. Inside it, the cluster has that much of the extended resource in all."""
        raise NotImplementedError(Feature.RESOURCES)


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)

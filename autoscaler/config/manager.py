"""The `[manager]` table of a pool file."""

from __future__ import annotations

import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from autoscaler.config import parsers
from autoscaler.config.clusters import CLUSTER_PATH_KEYS, CLUSTER_READERS
from autoscaler.config.units import parse_size
from autoscaler.model.endpoint import Endpoint
from autoscaler.model.errors import InvalidInput, quoted
from autoscaler.model.protocol import Node


@dataclass(frozen=True, slots=True)
class LocalSettings:
    memory_mb: int = 0
    """The memory to share out; 0 means all that the machine has. Unused if there are `nodes`."""
    nodes: tuple[Node, ...] = ()
    memory_enforcement: str = "auto"
    """"cgroup", "watch", or "auto" for a cgroup where one can be made."""
    log_dir: str = ""
    log_limit_mb: int = 64
    """The most output kept of each stream of each container; 0 keeps everything, of every container."""
    kind: str = "local"


@dataclass(frozen=True, slots=True)
class ClusterSettings:
    kind: str
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The keys of its kind that were given, as values that JSON can hold."""
    log_dir: str = ""
    log_limit_mb: int = 64


@dataclass(frozen=True, slots=True)
class ManagerSettings:
    backend: LocalSettings | ClusterSettings | Endpoint = LocalSettings()
    lease: float | None = None


def ip_address(value: object) -> str:
    text = parsers.text(value)
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        raise InvalidInput(f"{quoted(text)} is not an IP address") from None


_NODE_READERS: dict[str, parsers.Reader] = {
    "name": parsers.text,
    "memory": parse_size,
    "labels": parsers.text_table,
    "hostname": parsers.label,
    "role": parsers.label,
    "ip": ip_address,
}


def _nodes(value: object) -> tuple[Node, ...]:
    if not isinstance(value, list | tuple):
        raise InvalidInput("must be a list of tables; write each as [[manager.nodes]]")
    nodes: dict[str, Node] = {}
    for position, table in enumerate(value, start=1):
        with parsers.located(f"node {position}"):
            if not isinstance(table, Mapping):
                raise InvalidInput("must be a table with a name and memory")
            node = parsers.read_table(table, _NODE_READERS)
            for key in ("name", "memory"):
                if not node.get(key):
                    raise InvalidInput(f"{key}: missing")
            if node["name"] in nodes:
                raise InvalidInput("name: another node has the same one")
        name = node.pop("name")
        nodes[name] = Node(name, node.pop("memory"), **node)
    return tuple(nodes.values())


def _log_limit(value: object) -> int:
    return 0 if str(value).strip().lower() in ("0", "none", "unlimited") else parse_size(value)


def _lease(value: object) -> float:
    seconds = parsers.timeout(value)
    if seconds < 1:
        raise InvalidInput("must be at least 1s")
    return seconds


PATH_KEYS = ("log_dir", "token_file", "ca_file", "cert_file", "key_file", *CLUSTER_PATH_KEYS)
CLUSTER_KINDS = tuple(CLUSTER_READERS)
_LOG_READERS: dict[str, parsers.Reader] = {"log_dir": parsers.text, "log_limit": _log_limit}
_READERS_BY_KIND: dict[str, dict[str, parsers.Reader]] = {
    "local": {
        "memory": parse_size,
        "nodes": _nodes,
        "memory_enforcement": parsers.choice("auto", "cgroup", "watch"),
        **_LOG_READERS,
    },
    **{kind: readers | _LOG_READERS for kind, readers in CLUSTER_READERS.items()},
    "grpc": {
        **dict.fromkeys(("address", "token_file", "ca_file", "cert_file", "key_file"), parsers.text),
        "tls": parsers.boolean,
    },
}
_read_kind = parsers.choice(*_READERS_BY_KIND)


def read_manager(table: object) -> ManagerSettings:
    """Takes the table, or only its kind."""
    if table is None or isinstance(table, str):
        table = {"kind": table or "local"}
    with parsers.located("manager.kind"):
        kind = _read_kind(table.get("kind", "local")) if isinstance(table, Mapping) else "local"
    settings = parsers.read_table(table, {"kind": _read_kind, "lease": _lease, **_READERS_BY_KIND[kind]}, "manager")
    settings.pop("kind", None)
    lease = settings.pop("lease", None)
    if kind == "grpc":
        if not settings.get("address"):
            raise InvalidInput('manager.address: missing; give "HOST:PORT" or "unix:PATH"')
        return ManagerSettings(Endpoint(**settings), lease)
    if kind in CLUSTER_KINDS:
        names = {"log_dir": "log_dir", "log_limit": "log_limit_mb"}
        logs = {name: settings.pop(key) for key, name in names.items() if key in settings}
        return ManagerSettings(ClusterSettings(kind, settings, **logs), lease)
    if "memory" in settings and settings.get("nodes"):
        raise InvalidInput("manager.memory: cannot be combined with manager.nodes, which have their own")
    sizes = {f"{key}_mb": settings.pop(key) for key in ("memory", "log_limit") if key in settings}
    return ManagerSettings(LocalSettings(**settings, **sizes), lease)

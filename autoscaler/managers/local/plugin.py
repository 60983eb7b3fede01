"""Declares `kind = "local"` and its `[manager]` keys. It needs no cluster, so it implements `Backend` directly."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autoscaler.config import parsers
from autoscaler.config.manager import LocalSettings, ip_address
from autoscaler.config.units import format_size, parse_size
from autoscaler.model.errors import InvalidInput
from autoscaler.model.protocol import ManagerInfo, Node
from autoscaler.plugins.declaration import Declaration, Preview

if TYPE_CHECKING:
    from autoscaler.managers.backend import Backend

NODE_READERS: dict[str, parsers.Reader] = {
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
            node = parsers.read_table(table, NODE_READERS)
            for key in ("name", "memory"):
                if not node.get(key):
                    raise InvalidInput(f"{key}: missing")
            if node["name"] in nodes:
                raise InvalidInput("name: another node has the same one")
        name = node.pop("name")
        nodes[name] = Node(name, node.pop("memory"), **node)
    return tuple(nodes.values())


class _LocalDeclaration(Declaration):
    keys: Mapping[str, parsers.Reader] = {
        "memory": parse_size,
        "nodes": _nodes,
        "memory_enforcement": parsers.choice("auto", "cgroup", "watch"),
    }
    flags: Mapping[str, tuple[str, str]] = {
        "memory": ("SIZE", "the memory to share out (default: the machine's)"),
        "memory_enforcement": ("HOW", "auto, cgroup or watch"),
    }
    cleanup_note = "Local workers need no cleanup: they end with their manager."
    runs_here = True

    def settings(self, kind: str, options: dict[str, Any], logs: Mapping[str, Any]) -> LocalSettings:
        if "memory" in options and options.get("nodes"):
            raise InvalidInput("manager.memory: cannot be combined with manager.nodes, which have their own")
        return LocalSettings(options.pop("memory", 0), **options, **logs)

    def make_backend(self, settings: LocalSettings, folder: Path) -> Backend:
        from autoscaler.managers.local.backend import LocalBackend

        return LocalBackend(settings, folder)

    def preview(self, settings: LocalSettings) -> Preview:
        from autoscaler.managers.local.memory.capacity import machine_memory_mb
        from autoscaler.managers.local.nodes import CAPABILITIES, with_defaults

        total_mb = sum(node.memory_mb for node in self.configured_nodes(settings))
        machine_mb = machine_memory_mb(configured_mb=total_mb)
        nodes = self.configured_nodes(settings) or (Node("local", machine_mb),)
        warnings = []
        if total_mb > machine_mb:
            key = "nodes" if settings.nodes else "memory"
            warnings.append(
                f"manager.{key}: shares out {format_size(total_mb)}, but this machine has {format_size(machine_mb)}"
            )
        if os.path.isfile(settings.log_dir):
            warnings.append(f"manager.log_dir: {settings.log_dir} is a file, not a folder")
        info = ManagerInfo(settings.kind, machine_mb, capabilities=CAPABILITIES)
        return Preview(info, tuple(map(with_defaults, nodes)), warnings)

    def configured_nodes(self, settings: LocalSettings) -> Sequence[Node]:
        return (Node("local", settings.memory_mb),) if settings.memory_mb else settings.nodes


PLUGIN = _LocalDeclaration()

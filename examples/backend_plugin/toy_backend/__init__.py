"""Adds `kind = "toy"`: a pretend cluster whose containers are child processes of the manager."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from autoscaler.backends import BackendPlugin, readers

if TYPE_CHECKING:
    from autoscaler.backends import Driver


def _make_driver(options: Mapping[str, Any]) -> Driver:
    from toy_backend.driver import ToyDriver

    return ToyDriver(options.get("node_count", 2), options.get("node_memory", 1024))


PLUGIN = BackendPlugin(
    _make_driver,
    keys={"node_count": readers.integer(1, 100), "node_memory": readers.size},
    cleanup_note="A toy cluster has nothing to list. Start the pool again to end what a killed manager left.",
)

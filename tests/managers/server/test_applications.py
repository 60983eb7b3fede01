from dataclasses import replace
from unittest.mock import Mock

import pytest

from autoscaler.managers.server.applications import REMEMBERED_GONE_NODES, Registry
from autoscaler.model.errors import AutoscalerError
from autoscaler.model.protocol import (
    Allocation,
    ContainerReport,
    ContainerRequest,
    ContainerState,
    Inventory,
    Launch,
    Node,
    NodeChange,
    NodeUsage,
    Registration,
)
from autoscaler.rpc.manager_messages import decode_inventory, encode_inventory
from tests.controller.resource_manager.faulty_manager import PaperBackend

REGISTRATION = Registration("app", "test", 1, "first")


@pytest.fixture
def registry() -> Registry:
    return Registry(PaperBackend(), Mock(), lambda: "only")


def test_a_watch_that_missed_a_forgotten_node_gets_a_snapshot(registry: Registry) -> None:
    session = registry.register(REGISTRATION, 0)
    behind = registry.changes(session, 0).cursor
    registry.node_changed(Node("node", gone=True))
    informed = registry.changes(session, behind).cursor
    for number in range(REMEMBERED_GONE_NODES):
        registry.node_changed(Node(f"n{number}", gone=True))
    update = registry.changes(session, behind)
    assert update.snapshot and not update.nodes
    assert len(registry.changes(session, informed).nodes) == REMEMBERED_GONE_NODES


def test_a_backend_is_spared_what_it_cannot_do(registry: Registry) -> None:
    session = registry.register(REGISTRATION, 0)
    plain = ContainerRequest(1, Launch("job", ("true",)), 0, 1, 10)
    for request in (
        replace(plain, node="node"),
        replace(plain, placeholder=True),
        replace(plain, launch=replace(plain.launch, needs_port=True)),
        replace(plain, launch=replace(plain.launch, constraints=("node.id == node",))),
    ):
        with pytest.raises(AutoscalerError, match="does not support"):
            registry.allocate(session, Allocation(requests=[request]), 0)
    with pytest.raises(AutoscalerError, match="does not own its nodes"):
        registry.change_node(NodeChange("node", remove=True))
    assert registry.inventory("app") == Inventory([], [], 0)


def test_a_large_inventory_travels_in_parts() -> None:
    reports = [ContainerReport(number, ContainerState.REQUESTED, waiting_for="x" * 1000) for number in range(3000)]
    inventory = Inventory(reports, [NodeUsage("a", 10, 11, -1)], 3000)
    parts = list(encode_inventory(inventory))
    assert len(parts) > 1 and decode_inventory(parts) == inventory

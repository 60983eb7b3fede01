from dataclasses import replace
from unittest.mock import Mock

import pytest

from autoscaler.managers.server.applications import REMEMBERED_GONE_NODES, ApplicationTable
from autoscaler.model.errors import AutoscalerError
from autoscaler.model.protocol import (
    AllocateBatch,
    ContainerRequest,
    ContainerState,
    ContainerStatus,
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
def table() -> ApplicationTable:
    return ApplicationTable(PaperBackend(), Mock(), lambda: "only")


def test_a_watch_that_missed_a_forgotten_node_gets_a_snapshot(table: ApplicationTable) -> None:
    session = table.register(REGISTRATION, 0)
    behind = table.changes(session, 0).cursor
    table.node_changed(Node("node", gone=True))
    informed = table.changes(session, behind).cursor
    for number in range(REMEMBERED_GONE_NODES):
        table.node_changed(Node(f"n{number}", gone=True))
    batch = table.changes(session, behind)
    assert batch.snapshot and not batch.nodes
    assert len(table.changes(session, informed).nodes) == REMEMBERED_GONE_NODES


def test_a_call_that_needs_a_missing_capability_is_refused(table: ApplicationTable) -> None:
    session = table.register(REGISTRATION, 0)
    plain = ContainerRequest(1, Launch("job", ("true",)), 0, 1, 10)
    for request in (
        replace(plain, node="node"),
        replace(plain, placeholder=True),
        replace(plain, launch=replace(plain.launch, needs_port=True)),
        replace(plain, launch=replace(plain.launch, constraints=("node.id == node",))),
    ):
        with pytest.raises(AutoscalerError, match="does not support"):
            table.allocate(session, AllocateBatch(requests=[request]), 0)
    with pytest.raises(AutoscalerError, match="does not own its nodes"):
        table.change_node(NodeChange("node", remove=True))
    assert table.inventory("app") == Inventory([], [], 0)


def test_a_large_inventory_travels_in_parts() -> None:
    reports = [ContainerStatus(number, ContainerState.REQUESTED, waiting_for="x" * 1000) for number in range(3000)]
    inventory = Inventory(reports, [NodeUsage("a", 10, 11, -1)], 3000)
    parts = list(encode_inventory(inventory))
    assert len(parts) > 1 and decode_inventory(parts) == inventory

"""Constraints, an operator's changes to nodes, and the inventory."""

from dataclasses import replace

import pytest

from autoscaler.core.errors import Reason
from autoscaler.core.resources import ContainerState, ExitStatus, NodeChange
from tests.conformance.application import refused
from tests.conformance.subjects import Work

BLUE = ("node.labels.colour == blue",)


def test_constraints_choose_the_node(app, node):
    assert app.running(app.ask(constraints=BLUE)).node == node
    assert app.running(app.ask(constraints=("node.labels.colour != blue",))).node != node


def test_a_request_that_matches_nothing_blocks_no_other_and_waits_for_a_label(app, client, node):
    container = app.ask(constraints=("node.labels.disk == ssd",))
    app.waits(container, "node.labels.disk == ssd")
    app.catch_up()
    client.change_node(NodeChange(node, set_labels={"disk": "ssd"}))
    assert app.running(container).node == node


def test_a_pinned_request_ignores_avoidance(app, node):
    assert app.running(app.ask(node=node, avoided_nodes=frozenset({node}))).node == node


@pytest.mark.parametrize("state", ["paused", "draining"])
def test_a_closed_node_keeps_its_containers_and_takes_none_until_resumed(app, client, node, state):
    kept = app.start(node=node)
    client.change_node(NodeChange(node, state=state))
    waiting = [app.ask(node=node), app.ask(constraints=BLUE)]
    for container in waiting:
        app.waits(container, state)
    client.change_node(NodeChange(node, state="active"))
    assert {app.running(container).node for container in (*waiting, kept)} == {node}


def test_a_change_is_reported_once(app, client, node):
    before = app.update()
    change = NodeChange(node, 999, {"disk": "ssd"}, ("colour",), "paused", "host", "edge", "192.0.2.1")
    client.change_node(change)
    after = app.update(before.cursor)
    (changed,) = after.nodes
    assert (changed.memory_mb, changed.labels, changed.state) == (999, {"disk": "ssd"}, "paused")
    assert (changed.hostname, changed.role, changed.ip) == ("host", "edge", "192.0.2.1")
    client.change_node(change)
    client.change_node(NodeChange(node, 999, add=True))
    assert not app.update(after.cursor).nodes


def test_removing_a_node_aborts_its_containers_without_grace(app, client, node, subject):
    containers = [app.start(Work(ignores_sigterm=True), node=node), app.hold(node=node).id]
    cursor = app.update().cursor
    for _ in range(2):
        client.change_node(NodeChange(node, remove=True))
    assert [(each.id, each.gone) for each in app.update(cursor).nodes] == [(node, True)]
    assert [app.exit_of(each).status for each in containers] == [ExitStatus.ABORTED] * 2
    assert node not in {each.id for each in app.update().nodes}
    waiting = app.ask(node=node)
    app.waits(waiting, "to join")
    client.change_node(NodeChange(node, subject.small_mb, add=True))
    app.running(waiting)
    assert app.used_mb(node) == subject.small_mb


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"id": "nowhere", "state": "paused"}, "unknown node"),
        ({"id": "nowhere", "remove": True}, "unknown node"),
        ({"id": "new", "add": True}, "memory"),
        ({"id": "", "add": True, "memory_mb": 1}, "name"),
        ({"add": True, "memory_mb": 1}, "already exists"),
        ({"add": True, "remove": True}, "at once"),
        ({"memory_mb": 0}, "memory"),
        ({"memory_mb": -1}, "memory"),
        ({"state": "asleep"}, "state"),
        ({"ip": "somewhere"}, "IP address"),
        ({"set_labels": {"a b": "c"}}, "labels"),
        ({"set_labels": {"a": "b"}, "remove_labels": ("a",)}, "both"),
    ],
)
def test_a_bad_change_is_refused_whole(app, client, node, fields, words):
    cursor = app.update().cursor
    with refused(Reason.INVALID_ARGUMENT, words):
        client.change_node(replace(NodeChange(node), **fields))
    assert not app.update(cursor).nodes


def test_a_node_cannot_shrink_below_what_it_holds(app, client, node, subject):
    app.start(node=node)
    with refused(Reason.LIMIT_EXCEEDED, "drain"):
        client.change_node(NodeChange(node, subject.small_mb - 1))
    client.change_node(NodeChange(node, subject.small_mb))


@pytest.mark.parametrize("fields", [{"constraints": ("node.colour == blue",)}, {"replaces": 99}])
def test_a_bad_request_is_refused(app, node, fields):
    with refused(Reason.INVALID_ARGUMENT):
        app.ask(**fields)
    assert not app.snapshot()


def test_the_inventory_lists_own_containers_and_counts_everyones_memory(app, new_application, client, node, subject):
    new_application().hold(node=node)
    container = app.start(node=node)
    inventory = client.inventory(app.id)
    assert [(each.id, each.state) for each in inventory.containers] == [(container, ContainerState.RUNNING)]
    assert inventory.last_container_id == container
    assert app.used_mb(node) == 2 * subject.small_mb
    with refused(Reason.UNKNOWN_SESSION):
        client.inventory("stranger")

"""Tests an operator's changes to nodes, and the accounting of their memory, on a manager that owns its nodes."""

from dataclasses import replace

import pytest

from autoscaler.conformance.application import refused
from autoscaler.conformance.subject import Work
from autoscaler.model.errors import Reason
from autoscaler.model.protocol import ExitStatus, NodeChange

BLUE = ("node.labels.colour == blue",)


def test_labels_choose_the_node(app, own_node):
    assert app.running(app.ask(constraints=BLUE)).node == own_node
    assert app.running(app.ask(constraints=("node.labels.colour != blue",))).node != own_node


def test_a_request_waits_for_a_label(app, client, own_node):
    container = app.ask(constraints=("node.labels.disk == ssd",))
    app.waits(container, "node.labels.disk == ssd")
    client.change_node(NodeChange(own_node, set_labels={"disk": "ssd"}))
    assert app.running(container).node == own_node


@pytest.mark.parametrize("state", ["paused", "draining"])
def test_a_closed_node_keeps_its_containers_and_takes_none_until_resumed(app, client, own_node, state):
    kept = app.start(node=own_node)
    client.change_node(NodeChange(own_node, state=state))
    waiting = [app.ask(node=own_node), app.ask(constraints=BLUE)]
    for container in waiting:
        app.waits(container, state)
    client.change_node(NodeChange(own_node, state="active"))
    assert {app.running(container).node for container in (*waiting, kept)} == {own_node}


def test_a_change_is_reported_once(app, client, own_node):
    before = app.update()
    change = NodeChange(own_node, 999, {"disk": "ssd"}, ("colour",), "paused", "host", "edge", "192.0.2.1")
    client.change_node(change)
    after = app.update(before.cursor)
    (changed,) = after.nodes
    assert (changed.memory_mb, changed.labels, changed.state) == (999, {"disk": "ssd"}, "paused")
    assert (changed.hostname, changed.role, changed.ip) == ("host", "edge", "192.0.2.1")
    client.change_node(change)
    client.change_node(NodeChange(own_node, 999, add=True))
    assert not app.update(after.cursor).nodes


def test_removing_a_node_aborts_its_containers_without_grace(app, client, own_node, subject):
    containers = [app.start(Work(ignores_sigterm=True), node=own_node), app.hold(node=own_node).id]
    cursor = app.update().cursor
    for _ in range(2):
        client.change_node(NodeChange(own_node, remove=True))
    assert [(each.id, each.gone) for each in app.update(cursor).nodes] == [(own_node, True)]
    assert [app.exit_of(each).status for each in containers] == [ExitStatus.ABORTED] * 2
    assert own_node not in {each.id for each in app.update().nodes}
    waiting = app.ask(node=own_node)
    app.waits(waiting, "to join")
    client.change_node(NodeChange(own_node, subject.small_mb, add=True))
    app.running(waiting)
    assert app.used_mb(own_node) == subject.small_mb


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
def test_a_bad_change_is_refused_whole(app, client, own_node, fields, words):
    cursor = app.update().cursor
    with refused(Reason.INVALID_ARGUMENT, words):
        client.change_node(replace(NodeChange(own_node), **fields))
    assert not app.update(cursor).nodes


def test_a_node_cannot_shrink_below_what_it_holds(app, client, own_node, subject):
    app.start(node=own_node)
    with refused(Reason.LIMIT_EXCEEDED, "drain"):
        client.change_node(NodeChange(own_node, subject.small_mb - 1))
    client.change_node(NodeChange(own_node, subject.small_mb))


def test_the_inventory_counts_everyones_memory(app, new_application, client, own_node, subject):
    new_application().hold(node=own_node)
    app.start(node=own_node)
    assert app.used_mb(own_node) == 2 * subject.small_mb


def test_a_smaller_worker_gives_back_the_rest_of_its_placeholder(app, own_node, subject):
    held = app.hold(node=own_node, memory_mb=4 * subject.small_mb)
    waiting = app.ask(node=own_node, memory_mb=3 * subject.small_mb)
    app.waits(waiting, "come free")
    assert app.running(app.ask(replaces=held.id)).node == app.running(waiting).node == own_node
    assert app.used_mb(own_node) == 4 * subject.small_mb


def test_a_worker_takes_its_placeholder_on_a_paused_node(app, client, own_node):
    held = app.hold(node=own_node)
    client.change_node(NodeChange(own_node, state="paused"))
    assert app.running(app.ask(replaces=held.id)).node == own_node


@pytest.mark.parametrize("change", [{"state": "draining"}, {"remove_labels": ("colour",)}])
def test_but_not_where_it_would_now_be_stopped(app, client, own_node, change):
    held = app.hold(node=own_node)
    client.change_node(NodeChange(own_node, **change))
    app.waits(app.ask(replaces=held.id, constraints=BLUE), "node")
    assert app.used_mb(own_node) == 0

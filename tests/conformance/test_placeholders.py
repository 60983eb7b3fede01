"""Memory that is held for a worker, and handed to it."""

import pytest

from autoscaler.core.resources import ContainerState, ExitStatus, NodeChange
from tests.conformance.subjects import Work


def test_it_holds_memory_and_runs_nothing(app, node, subject):
    held = app.hold(work=Work(prints="ran", exits=0), node=node, memory_mb=4 * subject.small_mb)
    app.waits(app.ask(node=node), "come free")
    app.catch_up()
    assert (held.node, app.snapshot()[held.id], app.output(held.id)) == (node, held, "")


def test_its_worker_goes_ahead_of_older_requests_even_on_a_paused_and_avoided_node(app, client, node, subject):
    size = 4 * subject.small_mb
    held = app.hold(node=node, memory_mb=size)
    app.waits(app.ask(node=node), "come free")
    client.change_node(NodeChange(node, state="paused"))
    worker = app.ask(memory_mb=size, replaces=held.id, avoided_nodes=frozenset({node}))
    assert app.used_mb(node) == size
    assert app.running(worker).node == node
    assert app.reports[held.id].exit.status == ExitStatus.KILLED_BY_CONTROLLER


def test_a_smaller_worker_gives_back_the_difference(app, node, subject):
    held = app.hold(node=node, memory_mb=4 * subject.small_mb)
    waiting = app.ask(node=node, memory_mb=3 * subject.small_mb)
    app.waits(waiting, "come free")
    assert app.running(app.ask(replaces=held.id)).node == app.running(waiting).node == node
    assert app.used_mb(node) == 4 * subject.small_mb


def test_a_larger_worker_is_an_ordinary_request(app, node, subject):
    held = app.hold(node=node)
    app.waits(app.ask(node=node, memory_mb=5 * subject.small_mb, replaces=held.id), "it has")
    assert app.exit_of(held.id).status == ExitStatus.KILLED_BY_CONTROLLER
    assert app.used_mb(node) == 0


@pytest.mark.parametrize("change", [{"state": "draining"}, {"remove_labels": ("colour",)}])
def test_a_worker_does_not_start_where_it_would_be_stopped(app, client, node, change):
    held = app.hold(node=node)
    client.change_node(NodeChange(node, **change))
    app.waits(app.ask(replaces=held.id, constraints=("node.labels.colour == blue",)), "node")
    assert app.used_mb(node) == 0


def test_one_that_was_never_granted_ends_when_it_is_replaced(app, node):
    waiting = app.ask(node="nowhere", placeholder=True)
    app.running(app.ask(replaces=waiting))
    assert app.exit_of(waiting).status == ExitStatus.KILLED_BY_CONTROLLER


def test_only_a_placeholder_can_be_replaced(app, node):
    worker = app.start()
    app.running(app.ask(replaces=worker))
    assert app.snapshot()[worker].state is ContainerState.RUNNING


def test_it_is_freed_once(app, node, subject):
    held, _ = app.hold(node=node), app.hold(node=node)
    app.allocate(releases=[held.id, held.id])
    app.exit_of(held.id)
    app.allocate(releases=[held.id], forgets=[held.id])
    assert app.used_mb(node) == subject.small_mb
    app.running(app.ask(node=node, replaces=held.id))
    assert app.used_mb(node) == 2 * subject.small_mb


def test_a_worker_cancelled_in_the_same_batch_frees_the_room(app, node):
    worker = app.request(replaces=app.hold(node=node).id)
    app.allocate(requests=[worker], releases=[worker.id])
    assert app.exit_of(worker.id).status == ExitStatus.KILLED_BY_CONTROLLER
    assert app.used_mb(node) == 0


def test_it_ends_like_any_container(app, new_application, client, node):
    held = app.hold(node=node)
    client.disrupt(app.id, held.id, preempt=True)
    assert app.exit_of(held.id).status == ExitStatus.PREEMPTED
    finished, lapsed = new_application(), new_application()
    finished.hold(node=node)
    finished.finish()
    held = lapsed.hold(node=node)
    lapsed.register(lease=0.5)
    assert lapsed.exit_of(held.id).status == ExitStatus.APPLICATION_ENDED
    assert app.used_mb(node) == 0

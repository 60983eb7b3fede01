"""Tests placeholders, which reserve memory for a worker that later takes them over."""

import pytest

from autoscaler.conformance.subject import Work
from autoscaler.model.protocol import ContainerState, ExitStatus


@pytest.mark.usefixtures("needs_placeholders", "needs_constraints")
class TestPlaceholders:
    def test_one_holds_memory_and_runs_nothing(self, app, node, subject):
        size = node.memory_mb - subject.small_mb
        held = app.hold(work=Work(prints="ran", exits=0), node=node.id, memory_mb=size)
        waiting = app.ask(node=node.id, memory_mb=2 * subject.small_mb)
        app.catch_up()
        app.waits(waiting)
        assert (held.node, app.snapshot()[held.id], app.output(held.id)) == (node.id, held, "")

    def test_its_worker_goes_ahead_of_older_requests_even_on_an_avoided_node(self, app, node):
        held = app.hold(node=node.id, memory_mb=node.memory_mb)
        older = app.ask(node=node.id)
        app.waits(older)
        worker = app.ask(memory_mb=node.memory_mb, replaces=held.id, avoided_nodes=frozenset({node.id}))
        assert app.running(worker).node == node.id
        assert app.reports[held.id].exit.status == ExitStatus.KILLED_BY_CONTROLLER
        assert app.snapshot()[older].state is ContainerState.REQUESTED

    def test_a_smaller_worker_runs_its_own_command_there(self, app, node, subject):
        held = app.hold(work=Work(prints="placeholder"), node=node.id, memory_mb=2 * subject.small_mb)
        worker = app.ask(Work(prints="worker", exits=3), replaces=held.id)
        assert (app.exit_of(worker).status, app.output(worker)) == (3, "worker\n")
        assert app.reports[worker].node == node.id

    def test_a_larger_worker_is_an_ordinary_request(self, app, node):
        held = app.hold(node=node.id)
        worker = app.ask(node=node.id, memory_mb=node.memory_mb, replaces=held.id)
        assert app.running(worker).memory_mb == node.memory_mb
        assert app.exit_of(held.id).status == ExitStatus.KILLED_BY_CONTROLLER

    def test_a_worker_does_not_start_on_a_node_that_it_does_not_match(self, app, node):
        held = app.hold(node=node.id)
        app.waits(app.ask(replaces=held.id, constraints=("node.labels.disk == tape",)), "tape")
        assert app.exit_of(held.id).status == ExitStatus.KILLED_BY_CONTROLLER
        app.check_holds_only(node, 0)

    def test_one_that_was_never_granted_ends_when_it_is_replaced(self, app):
        waiting = app.ask(node="nowhere", placeholder=True)
        app.running(app.ask(replaces=waiting))
        assert app.exit_of(waiting).status == ExitStatus.KILLED_BY_CONTROLLER

    def test_nothing_else_can_be_replaced(self, app):
        worker = app.start()
        app.running(app.ask(replaces=worker))
        assert app.snapshot()[worker].state is ContainerState.RUNNING

    def test_it_is_freed_once(self, app, node, subject):
        held, _ = app.hold(node=node.id), app.hold(node=node.id)
        app.allocate(releases=[held.id, held.id])
        app.exit_of(held.id)
        app.allocate(releases=[held.id], forgets=[held.id])
        app.running(app.ask(node=node.id, replaces=held.id))
        app.check_holds_only(node, 2 * subject.small_mb)

    def test_a_worker_cancelled_in_the_same_batch_frees_the_room(self, app, node):
        worker = app.request(replaces=app.hold(node=node.id).id)
        app.allocate(requests=[worker], releases=[worker.id])
        assert app.exit_of(worker.id).status == ExitStatus.KILLED_BY_CONTROLLER
        app.check_holds_only(node, 0)

    def test_it_ends_with_its_application(self, app, new_application, node):
        finished, lapsed = new_application(), new_application()
        finished.hold(node=node.id)
        finished.finish()
        held = lapsed.hold(node=node.id)
        lapsed.register(lease=0.1)
        assert lapsed.exit_of(held.id).status == ExitStatus.APPLICATION_ENDED
        app.check_holds_only(node, 0)

    @pytest.mark.usefixtures("needs_disrupt")
    def test_it_can_be_preempted(self, app, client, node):
        held = app.hold(node=node.id)
        client.disrupt(app.id, held.id, preempt=True)
        assert app.exit_of(held.id).status == ExitStatus.PREEMPTED
        app.check_holds_only(node, 0)

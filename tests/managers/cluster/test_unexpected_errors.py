"""A bug in any step of a container's task is logged, and the container still ends, is reported, and is removed."""

import asyncio
import math

import pytest

from autoscaler.conformance.application import Application, refused
from autoscaler.conformance.subject import Work
from autoscaler.managers.cluster import throttle
from autoscaler.managers.cluster.driver import RetryLater
from autoscaler.managers.cluster.nodes import Nodes
from autoscaler.managers.cluster.store import ClusterStore
from autoscaler.managers.logs.store import Logs
from autoscaler.managers.server.applications import ApplicationTable
from autoscaler.model.errors import Reason
from autoscaler.model.protocol import ContainerState, ExitStatus, Outcome
from tests.managers.cluster.memory_cluster import NODE_MB
from tests.support.waiting import wait_until

ABORTED_BY_BUG = (ExitStatus.KILLED_BY_MANAGER, "the manager met an error (PlantedError); see its stderr")


class PlantedError(Exception):
    pass


@pytest.fixture
def plant(monkeypatch, caplog):
    """Makes a method raise when `when(*arguments)` holds, and checks after the test that the error was logged."""

    def plant(owner, name, when=lambda *_: True, times=math.inf):
        method = getattr(owner, name)

        def broken(self, *arguments):
            nonlocal times
            if times > 0 and when(*arguments):
                times -= 1
                raise PlantedError("a secret")
            return method(self, *arguments)

        monkeypatch.setattr(owner, name, broken)

    yield plant
    assert any(record.exc_info and record.exc_info[0] is PlantedError for record in caplog.get_records("call"))


def end_of(app, container):
    exit = app.exit_of(container)
    return exit.status, exit.diagnostics


def assert_nothing_is_stranded(bench, app):
    wait_until(lambda: not bench.containers())
    app.finish()
    assert app.id in bench.cluster.outcomes


class TestChoosingNodes:
    def test_before_the_submit(self, bench, app, plant):
        plant(Nodes, "target")
        assert end_of(app, app.ask()) == ABORTED_BY_BUG
        assert not bench.cluster.times_of("submit")
        assert_nothing_is_stranded(bench, app)

    def test_while_the_cluster_has_the_request(self, bench, app, plant):
        other = app.start(node="a", memory_mb=NODE_MB)
        container = app.ask(node="a")
        app.waits(container, "room")
        plant(Nodes, "target")
        app.allocate(avoided_nodes=frozenset("b"))
        assert end_of(app, container) == ABORTED_BY_BUG
        wait_until(lambda: [each.request.id for each in bench.containers()] == [other])
        assert app.snapshot()[other].state is ContainerState.RUNNING

    def test_while_a_call_waits_for_the_throttle(self, bench, app, plant, monkeypatch):
        monkeypatch.setattr(throttle, "FIRST_PAUSE", 3600)
        bench.inject("submit", RetryLater("over quota"), times=1)
        container = app.ask()
        app.waits(container, "over quota")
        plant(Nodes, "target")
        app.allocate(avoided_nodes=frozenset("b"))
        assert end_of(app, container) == ABORTED_BY_BUG
        assert_nothing_is_stranded(bench, app)


class TestThrottle:
    @pytest.mark.parametrize("times", [1, math.inf])
    def test_in_a_stop(self, bench, app, plant, times):
        container = app.start()
        plant(throttle.CallThrottle, "turn", lambda kind, *_: kind[0] == "stop", times)
        app.allocate(releases=[container])
        assert app.exit_of(container).status == ExitStatus.KILLED_BY_CONTROLLER
        assert_nothing_is_stranded(bench, app)

    def test_in_a_removal(self, bench, app, plant):
        plant(throttle.CallThrottle, "turn", lambda kind, *_: kind[0] == "remove", times=1)
        assert app.exit_of(app.ask(Work(exits=3))).status == 3
        assert_nothing_is_stranded(bench, app)


class TestStore:
    def test_before_the_submit(self, bench, app, plant):
        plant(ClusterStore, "put_container")
        assert end_of(app, app.ask()) == ABORTED_BY_BUG
        assert not bench.cluster.times_of("submit")
        assert_nothing_is_stranded(bench, app)

    def test_a_running_worker_is_stopped_with_its_grace(self, bench, app, plant):
        container = app.start(Work(ignores_sigterm=True), grace=0.2)
        plant(ClusterStore, "put_container")
        bench.do(lambda: bench.cluster.records[app.id].handles[container].note(key="value"))
        assert end_of(app, container) == ABORTED_BY_BUG
        assert len(bench.cluster.times_of("stop")) >= 2
        assert_nothing_is_stranded(bench, app)

    def test_a_worker_that_takes_over_a_placeholder_never_starts(self, bench, app, plant):
        held = app.hold()
        plant(ClusterStore, "put_container")
        assert end_of(app, app.ask(replaces=held.id)) == ABORTED_BY_BUG
        assert app.exit_of(held.id) and not bench.cluster.starts
        assert_nothing_is_stranded(bench, app)

    def test_an_exit_is_kept(self, bench, app, plant):
        plant(ClusterStore, "put_container", lambda _, handle: handle.exit)
        assert end_of(app, app.ask(Work(exits=3))) == (3, "")
        assert_nothing_is_stranded(bench, app)

    @pytest.mark.parametrize("method", ["put_application", "drop_application"])
    def test_the_application_still_ends(self, bench, app, plant, method):
        app.start()
        plant(ClusterStore, method)
        app.finish()
        assert (bench.cluster.applications, bench.cluster.outcomes.keys()) == ({}, {app.id})


class TestOutput:
    @pytest.mark.parametrize(
        ("owner", "method", "times"),
        [(Logs, "write", math.inf), (Logs, "end", 1), (ApplicationTable, "output_written", math.inf)],
    )
    def test_in_the_last_copy(self, bench, app, plant, owner, method, times):
        plant(owner, method, times=times)
        assert end_of(app, app.ask(Work(prints="last words", exits=3))) == (3, "")
        assert_nothing_is_stranded(bench, app)

    def test_a_worker_runs_on_after_a_failed_copy(self, app, plant):
        plant(Logs, "write")
        container = app.ask(Work(prints="lost"))
        app.running(container)
        assert app.output(container) == ""
        assert app.snapshot()[container].state is ContainerState.RUNNING

    def test_a_read_that_the_driver_cancels(self, bench, app):
        bench.inject("read_output", asyncio.CancelledError())
        assert app.exit_of(app.ask(Work(exits=3))).status == 3
        assert_nothing_is_stranded(bench, app)


class TestReporting:
    @pytest.mark.parametrize("state", [ContainerState.RUNNING, ContainerState.ENDED], ids=lambda state: state.name)
    def test_a_report_is_repeated(self, bench, app, plant, state):
        plant(ApplicationTable, "container_changed", lambda _, report: report.state is state, times=1)
        container = app.start()
        app.finish()
        assert app.exit_of(container).status == ExitStatus.APPLICATION_ENDED
        assert not bench.cluster.applications

    def test_the_end_of_the_application_is_repeated(self, bench, app, plant):
        plant(ApplicationTable, "application_ended", times=1)
        bench.do(bench.cluster.records[app.id].lost, "killed by an operator")
        with refused(Reason.APPLICATION_ENDED):
            wait_until(app.allocate)
        wait_until(lambda: bench.cluster.outcomes == {app.id: Outcome.KILLED})


def test_an_attach_that_the_driver_cancels_is_refused(bench, app):
    bench.inject("attach", asyncio.CancelledError(), times=1)
    with refused(Reason.UNAVAILABLE, "CancelledError"):
        Application(app.client, app.subject)

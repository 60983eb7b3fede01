"""Tests what the conformance suite cannot: the simulated cluster's clock, nodes and `SIMULATED_` variables."""

from __future__ import annotations

import pytest

from autoscaler.managers.backend import ContainerKey
from autoscaler.managers.simulated.backend import SimulatedCluster
from autoscaler.managers.simulated.clock import VirtualClock
from autoscaler.managers.simulated.served import simulated_backend
from autoscaler.model.errors import InvalidInput
from autoscaler.model.protocol import ContainerRequest, ContainerState, ContainerStatus, ExitStatus, Launch, Node

KEY = ContainerKey("app", 1)


class OneContainer:
    """One container, on a cluster of one node."""

    def __init__(self, memory_mb: int = 100, **variables: str) -> None:
        self.clock = VirtualClock()
        self.cluster = SimulatedCluster(self.clock, [Node("a", 1024)], increment_mb=128)
        self.cluster.open(self)
        launch = Launch("etl", ("work",), {f"SIMULATED_{name}": value for name, value in variables.items()})
        self.cluster.request("app", ContainerRequest(1, launch, 0, 1, memory_mb))
        self.clock.run_for(0)

    def container_changed(self, application_id: str, report: ContainerStatus) -> None:
        self.report = report

    def node_changed(self, node: Node) -> None:
        self.node = node

    def output_written(self, key: ContainerKey) -> None:
        pass

    def after(self, seconds: float) -> ContainerState:
        self.clock.run_for(seconds)
        return self.report.state


def test_a_container_runs_for_its_time_and_leaves_its_output():
    container = OneContainer(SECONDS="5", EXIT_CODE="3", MEMORY_MB="128", OUTPUT="hello")
    assert (container.after(4), container.after(1)) == (ContainerState.RUNNING, ContainerState.ENDED)
    assert (container.report.exit.status, container.report.exit.peak_mb, container.report.memory_mb) == (3, 128, 128)
    assert container.cluster.read_log(KEY, False, 1, 3) == (b"ell", 4)


def test_one_that_needs_more_than_its_size_runs_out_of_memory():
    exit = OneContainer(MEMORY_MB="129").report.exit
    assert (exit.status, exit.out_of_memory, exit.peak_mb) == (ExitStatus.EXCEEDED_PHYSICAL_MEMORY, True, 128)


def test_a_later_stop_shortens_the_grace_but_the_first_status_holds():
    container = OneContainer(IGNORES_SIGTERM="1")
    container.cluster.stop(KEY, ExitStatus.PREEMPTED, 30)
    container.cluster.stop(KEY, ExitStatus.KILLED_BY_CONTROLLER, 2)
    container.cluster.stop(KEY, ExitStatus.KILLED_BY_CONTROLLER, 60)
    assert (container.after(1), container.after(1)) == (ContainerState.RUNNING, ContainerState.ENDED)
    assert (container.report.exit.status, container.report.exit.raw_code) == (ExitStatus.PREEMPTED, 137)


def test_a_lost_node_aborts_its_containers():
    container = OneContainer()
    container.cluster.lose_node("a")
    assert (container.report.exit.status, container.node.gone) == (ExitStatus.ABORTED, True)


def test_a_request_waits_for_a_node_that_is_large_enough():
    container = OneContainer(2048)
    assert "none is that large" in container.report.waiting_for
    container.cluster.add_node(Node("b", 2048))
    assert (container.after(0), container.report.node) == (ContainerState.RUNNING, "b")


@pytest.mark.parametrize(("name", "value"), [("SECONDS", "soon"), ("EXIT_CODE", "-1"), ("MEMORY_MB", "nan")])
def test_a_malformed_variable_fails_the_launch_by_name(name, value):
    exit = OneContainer(**{name: value}).report.exit
    assert exit.status == ExitStatus.INVALID
    assert f"SIMULATED_{name}" in exit.diagnostics


def test_a_cluster_without_nodes_is_refused():
    with pytest.raises(InvalidInput, match="at least one node"):
        simulated_backend(0, 1024)

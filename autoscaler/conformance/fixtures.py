"""The suite's fixtures. They depend on the fixture `subject`, which the user's test module defines."""

import secrets
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from autoscaler.conformance.application import Application, wait_until
from autoscaler.conformance.subject import python
from autoscaler.controller.resource_manager.client import ManagerClient
from autoscaler.model.endpoint import Endpoint
from autoscaler.model.protocol import Capability, NodeChange

__all__ = [
    "app",
    "capabilities",
    "client",
    "endpoint",
    "needs_constraints",
    "needs_disrupt",
    "needs_own_nodes",
    "needs_placeholders",
    "needs_ports",
    "needs_private_tmp",
    "needs_stop_signal",
    "needs_stop_target",
    "new_application",
    "node",
    "own_node",
    "start_python",
]


@pytest.fixture(scope="module")
def endpoint(subject, tmp_path_factory):
    with subject.serving(tmp_path_factory.mktemp(subject.kind)) as address:
        yield Endpoint(address)


@pytest.fixture(scope="module")
def capabilities(endpoint, subject):
    with closing(ManagerClient(endpoint)) as client, closing(Application(client, subject)) as app:
        return app.info.capabilities


def _needs(capability):
    @pytest.fixture
    def skip_unless_claimed(capabilities):
        if capability not in capabilities:
            pytest.skip(f"the manager does not claim {capability}")

    return skip_unless_claimed


needs_constraints = _needs(Capability.CONSTRAINTS)
needs_disrupt = _needs(Capability.DISRUPT)
needs_own_nodes = _needs(Capability.OWN_NODES)
needs_placeholders = _needs(Capability.PLACEHOLDERS)
needs_ports = _needs(Capability.PORTS)
needs_private_tmp = _needs(Capability.PRIVATE_TMP)
needs_stop_signal = _needs(Capability.STOP_SIGNAL)
needs_stop_target = _needs(Capability.STOP_TARGET)


@pytest.fixture
def client(endpoint):
    with closing(ManagerClient(endpoint)) as client:
        yield client


@pytest.fixture
def new_application(client, subject):
    """Makes applications, and ends them after the test, since all tests share one manager."""
    with ExitStack() as cleanup:
        yield lambda: cleanup.enter_context(closing(Application(client, subject)))


@pytest.fixture
def app(new_application):
    return new_application()


@pytest.fixture
def start_python(app, subject):
    """Runs Python source with the given fields of `Launch`, and returns the container's id once it has printed."""
    if not subject.runs_python:
        pytest.skip("its containers run no real commands")

    def start_python(source, **fields):
        request = app.request()
        app.allocate(requests=[replace(request, launch=replace(request.launch, command=python(source), **fields))])
        app.running(request.id)
        wait_until(lambda: app.output(request.id).endswith("\n"))
        return request.id

    return start_python


@pytest.fixture
def node(app):
    """One of the manager's nodes, which may be its only one."""
    return max(app.update().nodes, key=lambda node: node.id)


@pytest.fixture
def own_node(needs_own_nodes, app, client, subject):
    """The name of a node that is added for the test, with the capacity for four small containers."""
    name = f"extra-{secrets.token_hex(4)}"
    client.change_node(NodeChange(name, 4 * subject.small_mb, {"colour": "blue"}, add=True))
    yield name
    client.change_node(NodeChange(name, remove=True))

import secrets
from contextlib import ExitStack, closing

import pytest

from autoscaler.controller.manager_client import ManagerClient
from autoscaler.core.resources import Capability, NodeChange
from tests.conformance.application import Application
from tests.conformance.subjects import SUBJECTS


@pytest.fixture(scope="module", params=[pytest.param(each, id=each.kind, marks=each.marks) for each in SUBJECTS])
def subject(request):
    return request.param


@pytest.fixture(scope="module")
def endpoint(subject, tmp_path_factory):
    with subject.serving(tmp_path_factory.mktemp(subject.kind)) as endpoint:
        yield endpoint


@pytest.fixture
def client(endpoint):
    with closing(ManagerClient(endpoint)) as client:
        yield client


@pytest.fixture
def new_application(client, subject):
    """Tests share a manager, so each leaves it empty."""
    with ExitStack() as cleanup:
        yield lambda: cleanup.enter_context(closing(Application(client, subject)))


@pytest.fixture
def app(new_application):
    return new_application()


@pytest.fixture
def node(app, client, subject):
    """The name of a node that is added for the test, with room for four small containers."""
    if Capability.OWN_NODES not in app.info.capabilities:
        pytest.skip("the manager does not own its nodes")
    name = f"extra-{secrets.token_hex(4)}"
    client.change_node(NodeChange(name, 4 * subject.small_mb, {"colour": "blue"}, add=True))
    yield name
    client.change_node(NodeChange(name, remove=True))

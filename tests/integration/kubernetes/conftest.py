import secrets
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.integration.kubernetes.bench import pool_on


@pytest.fixture(scope="session")
def namespace(kubernetes):
    """A namespace, and a kubeconfig with only the rights that the roles in examples/kubernetes give in it."""
    name = f"driver-{secrets.token_hex(4)}"
    return SimpleNamespace(name=name, path=f"/api/v1/namespaces/{name}", kubeconfig=kubernetes.application(name))


@pytest.fixture
def new_pool(namespace, tmp_path):
    with ExitStack() as stack:

        def new_pool(**keys):
            keys = {"kubeconfig": str(namespace.kubeconfig), **keys}
            return stack.enter_context(pool_on(tmp_path / secrets.token_hex(2), **keys))

        yield new_pool

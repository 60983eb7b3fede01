import pytest

from examples.temporal_server import temporal_server
from examples.yarn_cluster import yarn_cluster


@pytest.fixture(scope="session")
def temporal_address(tmp_path_factory):
    with temporal_server(tmp_path_factory.mktemp("temporal") / "server.log") as address:
        yield address


@pytest.fixture(scope="session")
def yarn(tmp_path_factory):
    """Tests take turns on it, so each leaves it whole and empty."""
    with yarn_cluster(tmp_path_factory.mktemp("yarn")) as cluster:
        yield cluster

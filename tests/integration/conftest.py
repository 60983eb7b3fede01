import pytest

from examples.temporal_server import temporal_server


@pytest.fixture(scope="session")
def temporal_address(tmp_path_factory):
    with temporal_server(tmp_path_factory.mktemp("temporal") / "server.log") as address:
        yield address

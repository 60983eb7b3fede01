import pytest

from tests.rpc.servers import TOKEN, Authority, ControlKind, ManagerKind


@pytest.fixture(scope="module", params=[ControlKind, ManagerKind], ids=["control", "manager"])
def kind(request):
    return request.param()


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="module")
def untrusted_authority(tmp_path_factory):
    """A certificate authority that no server trusts."""
    return Authority(tmp_path_factory.mktemp("untrusted_authority"))


@pytest.fixture(scope="module")
def token_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("token") / "token"
    path.write_text(TOKEN + "\n")
    return path

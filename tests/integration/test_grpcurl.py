"""A generic gRPC client can drive the service by reflection alone, with no proto file."""

import json
import secrets
import shutil
import subprocess

import pytest

from tests.support.service import SLEEPERS, Service
from tests.support.waiting import PATIENCE

CONTROL = "autoscaler.v1.ControlService"
TOKEN = secrets.token_hex(16)


@pytest.fixture
def service(processes, tmp_path):
    assert shutil.which("grpcurl"), "`grpcurl` is not on the PATH; `make test-integration` installs it"
    token_file = tmp_path / "token"
    token_file.touch(0o600)
    token_file.write_text(TOKEN)
    with Service(tmp_path, SLEEPERS, "--listen", "127.0.0.1:0", "--token-file", token_file) as service:
        yield service


def address(service, transport):
    (found,) = (each for each in service.addresses if each.startswith("unix:") == (transport == "unix"))
    return found


def grpcurl(address, *words, token=None, data=None):
    flags = ["-H", f"authorization: Bearer {token}"] if token else []
    flags += ["-d", json.dumps(data)] if data else []
    command = ["grpcurl", "-plaintext", *flags, address, *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


@pytest.mark.parametrize(("transport", "token"), [("unix", None), ("tcp", TOKEN)], ids=["unix", "tcp"])
def test_discovers_and_scales(service, transport, token):
    def call(*words, **data):
        return grpcurl(address(service, transport), *words, token=token, data=data)

    def output(*words, **data):
        result = call(*words, **data)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert {CONTROL, "grpc.health.v1.Health"} <= set(output("list").split())
    assert "rpc Scale ( .autoscaler.v1.ScaleRequest )" in output("describe", CONTROL)
    assert "uint32 set_point = 2;" in output("describe", "autoscaler.v1.ScaleRequest")
    assert json.loads(output("grpc.health.v1.Health/Check")) == {"status": "SERVING"}

    reply = json.loads(output(f"{CONTROL}/Scale", profile="etl", set_point=2, timestamp=2000))
    assert (reply["receipt"]["profile"], reply["receipt"]["timestamp"]) == ("etl", "2000")

    refusal = call(f"{CONTROL}/Scale", profile="etl", set_point=8, timestamp=1000)
    assert refusal.returncode != 0
    assert "Code: FailedPrecondition" in refusal.stderr
    assert '"reason": "STALE_TIMESTAMP"' in refusal.stderr
    assert service.client.status().profiles["etl"].set_point == 2


def test_tcp_needs_the_token(service):
    for token in (None, "not-the-token"):
        result = grpcurl(
            address(service, "tcp"), f"{CONTROL}/Scale", token=token, data={"profile": "etl", "set_point": 1}
        )
        assert result.returncode != 0
        assert "Unauthenticated" in result.stderr
    assert service.client.status().profiles["etl"].set_point == 0

"""The variables that the `nomad` command reads, and one clear message for each mistake in them."""

import shutil
import socket

import pytest

from autoscaler.managers.cluster.nodes import Nodes
from autoscaler.model.errors import AutoscalerError, Reason
from tests.integration.nomad.harness import attached_driver, driver_with, synchronous
from tests.integration.nomad_cluster import POLICY
from tests.support.cli import autoscaler


async def connects(**keys):
    async with attached_driver(**keys) as harness:
        return len(harness.nodes.known) == 2


async def connection_error(**keys):
    with pytest.raises(AutoscalerError) as caught:
        await connects(**keys)
    assert "\n" not in str(caught.value)
    return caught.value


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"NOMAD_TOKEN": ""}, "NOMAD_TOKEN is not set"),
        ({"NOMAD_TOKEN": "0f0f0f0f-0000-4000-8000-000000000000"}, "NOMAD_TOKEN must be a token with"),
        ({"NOMAD_NAMESPACE": "default"}, "use the namespace 'default'"),
        ({"NOMAD_REGION": "moon"}, "No path to region"),
        ({"NOMAD_CACERT": ""}, "certificate verify failed"),
        ({"NOMAD_CLIENT_CERT": "", "NOMAD_CLIENT_KEY": ""}, "NOMAD_CLIENT_CERT"),
        ({"NOMAD_TLS_SERVER_NAME": "server.moon.nomad"}, "not valid for 'server.moon.nomad'"),
    ],
)
@synchronous
async def test_a_wrong_variable(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    message = str(await connection_error())
    assert expected in message
    assert "0f0f0f0f" not in message


@pytest.mark.parametrize(
    "variables",
    [
        {"NOMAD_TLS_SERVER_NAME": "server.global.nomad", "NOMAD_REGION": "global"},
        {"NOMAD_CACERT": "", "NOMAD_SKIP_VERIFY": "true"},
        {"NOMAD_CACERT": "", "NOMAD_CAPATH": "{folder}"},
        {"NOMAD_TOKEN": "{token}\n", "NOMAD_ADDR": "{url}/"},
    ],
)
@synchronous
async def test_other_valid_variables(nomad, monkeypatch, tmp_path, variables):
    shutil.copy(nomad.environment["NOMAD_CACERT"], tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(folder=tmp_path, token=nomad.environment["NOMAD_TOKEN"], url=nomad.url))
    assert await connects()


@synchronous
async def test_keys_override_variables(nomad, monkeypatch):
    for name in ("NOMAD_ADDR", "NOMAD_NAMESPACE", "NOMAD_REGION"):
        monkeypatch.setenv(name, "wrong")
    assert await connects(address=nomad.url, namespace=nomad.environment["NOMAD_NAMESPACE"], region="global")


@pytest.mark.parametrize(
    ("permission", "instead", "expected"),
    [
        ('"submit-job", ', "", "submit-job"),
        ('"list-jobs", ', "", "list-jobs"),
        ('"read-job", ', "", "read-job"),
        ('node { policy = "read" }', "", "node policy"),
        ("nomad/jobs/autoscaler-*", "other", "nomad/jobs/autoscaler-*"),
        ("autoscaler/*", "other", "autoscaler/*"),
    ],
)
@synchronous
async def test_a_missing_permission_is_named(nomad, monkeypatch, permission, instead, expected):
    assert permission in POLICY
    monkeypatch.setenv("NOMAD_TOKEN", nomad.token(f"less-{abs(hash(permission))}", POLICY.replace(permission, instead)))
    error = await connection_error()
    assert (error.reason, expected in str(error)) == (Reason.UNAUTHENTICATED, True), error
    assert nomad.api("vars") == nomad.api("jobs") == []


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"namespace": "nightly"}, "has no namespace 'nightly'"),
        ({"node_pool": "gpu"}, "nonexistent node pool"),
        ({"priority": 101}, "priority must be between"),
    ],
)
@synchronous
async def test_a_wrong_key(nomad, monkeypatch, keys, expected):
    monkeypatch.setenv("NOMAD_TOKEN", nomad.admin_token)
    assert expected in str(await connection_error(**keys))


@synchronous
async def test_plain_http_to_an_agent_that_wants_tls(nomad):
    assert "HTTPS" in str(await connection_error(address=nomad.url.replace("https", "http")))


@synchronous
async def test_datacenters_limit_the_nodes():
    driver, nodes = driver_with(datacenters=["we*"]), Nodes(lambda _: None)
    await driver.connect(nodes)
    await driver.close()
    [node] = nodes.known.values()
    assert (node.hostname, node.memory_mb, node.labels["datacenter"]) == ("client-2", 2048, "west")


def test_the_command_says_once_that_nothing_listens(tmp_path):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{held.getsockname()[1]}"
        pool_file = tmp_path / "pool.toml"
        pool_file.write_text(
            f'[manager]\nkind = "nomad"\naddress = "{address}"\n[profiles.etl]\ncommand = "true"\nworkers = 1\n'
        )
        result = autoscaler("run", pool_file)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert f"cannot reach Nomad at {address}" in line

"""Workers follow their nodes."""

import asyncio
import json
from contextlib import closing

import psutil
import pytest

from autoscaler import AsyncPool, InvalidInput, Profile, Refused
from autoscaler.controller.resource_manager.client import ManagerClient
from autoscaler.model.endpoint import Endpoint
from autoscaler.model.protocol import NodeChange
from autoscaler.rpc.endpoints import socket_address
from autoscaler.rpc.manager_process import SOCKET_NAME
from tests.placement.harness import pids, placed, profile
from tests.support.cli import autoscaler
from tests.support.service import Service
from tests.support.waiting import PATIENCE, wait_until
from tests.support.workers import SLEEP

pytestmark = pytest.mark.usefixtures("processes")

POOL = """
[manager]
nodes = [
    { name = "a", memory = 256, labels = { colour = "blue" } },
    { name = "b", memory = 256, labels = { colour = "green" } },
]
[profiles.agent]
command = "sleep 600"
memory = 32
per_node = true
constraints = ["node.labels.colour == blue"]
[profiles.etl]
command = "sleep 600"
memory = 32
"""


def test_per_node_workers_follow_the_operators_changes(tmp_path, processes):
    with Service(tmp_path, POOL) as service:
        for arguments, expected in [
            (("add", "c", "--memory", "256MiB", "--label", "colour=blue"), ["a", "c"]),
            (("pause", "b"), ["a", "c"]),
            (("label", "b", "colour=blue"), ["a", "c"]),
            (("resume", "b"), ["a", "b", "c"]),
            (("pause", "b"), ["a", "b", "c"]),
            (("label", "c", "--remove", "colour"), ["a", "b"]),
            (("drain", "b"), ["a"]),
            (("remove", "a"), []),
        ]:
            result = service.cli("node", *arguments)
            assert result.returncode == 0, result.stderr
            service.client.wait_ready(timeout=PATIENCE)
            assert placed(processes, "agent") == expected, arguments
        nodes = json.loads(service.cli("node", "list", "--json").stdout)
        assert {node["id"]: node["state"] for node in nodes} == {"b": "draining", "c": "active"}
        assert "b     draining  256MiB  0        colour=blue" in service.cli("node", "list").stdout
        assert service.client.audit() == []
        assert not [event for event in service.client.events(follow=False) if event.kind == "failed"]


def test_a_node_is_drained_while_the_service_is_down(tmp_path, processes):
    with Service(tmp_path, POOL) as service:
        client = service.client
        client.edit_node("b", state="paused")
        client.scale("etl", 2)
        client.wait_ready(timeout=PATIENCE)
        client.edit_node("b", state="active")
        assert placed(processes, "etl") == ["a", "a"]
        service.kill()
        with closing(ManagerClient(Endpoint(socket_address(service.state_dir / "manager", SOCKET_NAME)))) as manager:
            manager.change_node(NodeChange("a", state="draining"))
        service.start()
        client.wait_ready(timeout=PATIENCE)
        assert (placed(processes, "agent"), placed(processes, "etl")) == ([], ["b", "b"])
        assert [worker.failures for worker in profile(client, "etl").workers] == [0, 0]


def test_an_async_pool_changes_nodes_and_refuses_bad_changes(processes):
    async def drive():
        async with AsyncPool({"agent": Profile(SLEEP, per_node=True, memory=32)}) as pool:
            await pool.add_node("more", "64MiB", labels={"disk": "ssd"})
            await pool.edit_node("more", labels={"rack": "7"}, remove_labels=["disk"])
            assert {node.id: node.labels for node in (await pool.status()).nodes}["more"] == {"rack": "7"}
            await pool.wait_ready(timeout=PATIENCE)
            assert placed(processes, "agent") == ["local", "more"]
            with pytest.raises(Refused, match="did you mean 'more'"):
                await pool.edit_node("mroe", state="paused")
            with pytest.raises(InvalidInput, match="state: 'asleep' is not one of"):
                await pool.edit_node("more", state="asleep")
            await pool.remove_node("more")
            assert await pool.audit() == []
        with pytest.raises(Refused, match="stopped"):
            await pool.add_node("late", 64)

    asyncio.run(drive())


def test_run_runs_a_per_node_profile_once_on_each_matching_node(tmp_path):
    file = tmp_path / "pool.toml"
    file.write_text(POOL.replace("sleep 600", "printenv AUTOSCALER_NODE"))
    result = autoscaler("run", file)
    assert result.returncode == 0, result.stderr
    assert [line for line in result.stdout.splitlines() if line.startswith("[")] == ["[agent-0] a"]


def test_a_slip_in_a_label_is_refused_and_stops_no_worker(tmp_path, processes):
    with Service(tmp_path, POOL) as service:
        for arguments, complaint in [
            (("label", "a", "colour==blue"), "write it like disk=ssd"),
            (("label", "a", "colour=blue,rack=7"), "holds several labels"),
            (("label", "a", "--remove", "node.labels.colour"), "leave out 'node.labels.'"),
            (("add", "c", "--memory", "64", "--label", "colour=blue rack=7"), "holds several labels"),
            (("add", "c", "--memory", "64", "--label", "node.labels.colour=blue"), "leave out 'node.labels.'"),
        ]:
            result = service.cli("node", *arguments)
            assert (result.returncode, complaint in result.stderr) == (2, True), result.stderr
        result = service.cli("node", "label", "a", "zones=1,2", "key=YQ==", "--remove", "color")
        assert (result.returncode, "a had no label 'color'" in result.stderr) == (0, True)
        service.client.wait_ready(timeout=PATIENCE)
        assert placed(processes, "agent") == ["a"]
        assert {node.id: node.labels for node in service.client.status().nodes} == {
            "a": {"colour": "blue", "zones": "1,2", "key": "YQ=="},
            "b": {"colour": "green"},
        }


def test_node_changes_outlast_a_kill_of_the_manager(tmp_path, processes):
    with Service(tmp_path, POOL) as service:
        client = service.client
        client.add_node("c", 256, labels={"colour": "blue"})
        client.edit_node("b", labels={"colour": "blue"})
        client.edit_node("a", state="draining")
        client.wait_ready(timeout=PATIENCE)
        before = set(pids(client, "agent").values())
        psutil.Process(int(min(before))).parent().kill()
        wait_until(lambda: before.isdisjoint(pids(client, "agent").values()))
        client.wait_ready(timeout=PATIENCE)
        assert placed(processes, "agent") == ["b", "c"]
        rows = [line.split()[:2] for line in service.cli("node", "list").stdout.splitlines()[1:]]
        assert rows == [["a", "draining"], ["b", "active"], ["c", "active"]]
        assert client.audit() == []


def test_an_update_says_what_it_left_as_it_was(tmp_path):
    newer = tmp_path / "newer.toml"
    newer.write_text(POOL.replace("sleep 600", "sleep 601") + 'workers = 2\nhealth_path = "/up"')
    with Service(tmp_path, POOL) as service:
        service.client.wait_ready(timeout=PATIENCE)
        service.client.edit_node("a", state="paused")
        result = service.cli("update", newer, "--wait")
        assert result.returncode == 0, result.stderr
        assert "etl keeps its set point of 0; for the file's number, run `autoscaler scale etl 2`" in result.stderr
        assert "profiles.etl.health_path: has no effect" in result.stderr
        assert "agent" not in result.stderr
        assert "rollout: agent: ended; version 2, 1 outdated" in service.cli("status").stdout


@pytest.mark.parametrize("keys", ['health_path = "/up"', 'gang_timeout = "1m"', "workers = 3\nper_node = true"])
def test_check_points_out_a_key_that_has_no_effect(tmp_path, keys):
    file = tmp_path / "pool.toml"
    file.write_text(POOL + keys)
    result = autoscaler("check", file)
    assert (result.returncode, result.stderr.count("warning:")) == (0, 1)
    assert f"profiles.etl.{keys.split()[0]}: " in result.stderr

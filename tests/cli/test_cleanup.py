import json

import pytest

from autoscaler.cli.main import main
from autoscaler.managers import discovery
from autoscaler.managers.cluster import leases
from autoscaler.managers.cluster.driver import RetryLater
from autoscaler.managers.cluster.handles import LivenessLease
from tests.managers.cluster.memory_cluster import MemoryCluster, MemoryDriver, fault


@pytest.fixture
def cluster(monkeypatch):
    cluster = MemoryCluster()
    cluster.applications = {"a1": {}, "b2": {}}
    cluster.marks = {"a1": ("nightly", LivenessLease(1.0, 600.0)), "b2": ("odd\x1b[2J", LivenessLease(0, 0))}
    monkeypatch.setattr(discovery, "make_driver", lambda settings: MemoryDriver(cluster))
    monkeypatch.setattr(leases, "LONGEST_PERIOD", 0)
    return cluster


def pool_file(folder, manager):
    (folder / "nightly.toml").write_text(f'[manager]\n{manager}\n[profiles.etl]\ncommand = "work"')
    return str(folder / "nightly.toml")


def test_a_pool_file_covers_only_its_own_pool(cluster, tmp_path, capsys):
    assert main(["cleanup", pool_file(tmp_path, 'kind = "nomad"'), "--json"]) == 0
    found = {"id": "a1", "pool": "nightly", "containers": 0, "renewed_at": 1, "lease": 600, "state": "removed"}
    assert json.loads(capsys.readouterr().out) == {"manager": "nomad", "applications": [found | {"error": ""}]}
    assert cluster.marks.keys() == {"b2"}


def test_a_kind_covers_every_pool_and_their_names_stay_text(cluster, capsys):
    assert main(["cleanup", "--manager", "kubernetes", "--dry-run"]) == 0
    out = capsys.readouterr().out
    assert (out.count("abandoned"), "\x1b" in out, len(cluster.marks)) == (2, False, 2)
    assert out.endswith("Would remove 2 of 2 found.\n")


def test_a_refusal_is_named_and_fails_the_command(cluster, capsys):
    cluster.faults["remove_application"] = fault(RetryLater("forbidden"), times=1)
    assert main(["cleanup", "--manager", "nomad"]) == 1
    assert "cannot remove a1: forbidden" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["yarn", "local"])
def test_where_none_is_needed_it_says_so(cluster, capsys, kind):
    assert main(["cleanup", "--manager", kind]) == 0
    assert "no cleanup" in capsys.readouterr().out
    assert not cluster.calls


def test_bad_usage_names_the_cause(cluster, tmp_path, capsys):
    remote = pool_file(tmp_path, 'kind = "grpc"\naddress = "unix:manager.sock"')
    for arguments, cause in (
        ([], "give either"),
        ([remote, "--manager", "nomad"], "give either"),
        ([remote], "runs on its own"),
        (["--manager", "mesos"], "--manager: 'mesos' is not one of"),
        (["--manager", "nomad", "--config", remote], 'table of kind "nomad"'),
    ):
        assert main(["cleanup", *arguments]) == 2
        assert cause in capsys.readouterr().err
    assert not cluster.calls

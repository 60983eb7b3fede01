"""Health and rolling updates, with real processes."""

import json

import pytest

from autoscaler import Pool, WorkerFailed
from tests.placement.harness import pids, profile, versions, web, web_file
from tests.support.service import Service
from tests.support.waiting import PATIENCE, wait_until
from tests.support.workers import SLEEP, worker

pytestmark = pytest.mark.usefixtures("processes")


def test_a_rollout_with_an_http_probe_and_no_surge_ends(tmp_path, processes):
    settings = {"min_healthy": 0.6, "max_surge": 0}
    with Pool(web(tmp_path, "v1", **settings)) as pool:
        pool.wait_ready(timeout=PATIENCE)
        pool.update(web(tmp_path, "v2", **settings))
        pool.wait_ready(timeout=PATIENCE)
        assert versions(processes) == ["v2"] * 3
        status = profile(pool)
        assert (status.version, status.rollout, status.outdated) == (2, "", 0)
        assert {(each.health, each.version) for each in status.workers} == {("healthy", 2)}
        assert pool.audit() == []
        changes = [each.kind for each in pool.events(follow=False) if each.kind in ("ready", "stopping", "started")]
    # One at a time: each old worker stops only once the one before has a healthy successor.
    assert changes[6:] == ["stopping", "started", "ready"] * 3


def test_a_tcp_probe_passes_only_for_a_worker_that_listens(tmp_path):
    with Pool(web(tmp_path, "v1", health="tcp", workers=1)) as pool:
        pool.update({"deaf": web(tmp_path, "v1", health="tcp", workers=1, command=SLEEP)["web"]})
        pool.wait_ready("web", timeout=PATIENCE)
        assert worker(pool, "web-0").address.startswith("127.0.0.1:")
        wait_until(lambda: worker(pool, "deaf-0").health == "unhealthy")
        assert worker(pool, "deaf-0").waiting_for == "its tcp probe to pass"


def test_a_worker_that_stays_unhealthy_is_replaced(tmp_path):
    with Pool(web(tmp_path, "v1", workers=2, unhealthy_timeout=0.2)) as pool:
        pool.wait_ready(timeout=PATIENCE)
        (tmp_path / "ill-web-1-1").touch()
        wait_until(lambda: worker(pool, "web-1").attempt == 2)
        pool.wait_ready(timeout=PATIENCE)
        assert [(each.attempt, each.failures) for each in profile(pool).workers] == [(1, 0), (2, 1)]


def test_a_failing_version_pauses_and_the_same_update_resumes_it(tmp_path, processes):
    (tmp_path / "ill-v2").touch()
    newer = web(tmp_path, "v2", workers=2, start_timeout=2, max_failures=1)
    with Pool(web(tmp_path, "v1", workers=2)) as pool:
        pool.wait_ready(timeout=PATIENCE)
        pool.update(newer)
        with pytest.raises(WorkerFailed, match="rollout of version 2 is paused"):
            pool.wait_ready(timeout=PATIENCE)
        wait_until(lambda: versions(processes) == ["v1"] * 2)
        assert (profile(pool).rollout, profile(pool).ready) == ("paused", 2)

        (tmp_path / "ill-v2").unlink()
        pool.update(newer)
        pool.wait_ready(timeout=PATIENCE)
        assert versions(processes) == ["v2"] * 2


def test_a_failing_version_is_rolled_back(tmp_path):
    with Service(tmp_path, web_file(tmp_path, "v1")) as service:
        service.client.wait_ready(timeout=PATIENCE)
        before = pids(service.client)
        broken = tmp_path / "broken.toml"
        broken.write_text(web_file(tmp_path, "v2", command="false", max_failures=1, on_update_failure="rollback"))
        result = service.cli("update", broken, "--wait")
        assert (result.returncode, result.stdout) == (1, "web: rolling out version 2\n")
        assert "is rolled back" in result.stderr
        assert pids(service.client) == before
        assert "rollout: web: rolled back; version 1" in service.cli("status").stdout


def test_a_rollout_survives_a_crash_while_its_first_new_worker_starts(tmp_path, processes):
    settings = {"min_healthy": 0.6, "max_surge": 0}
    (tmp_path / "ill-v2").touch()
    with Service(tmp_path, web_file(tmp_path, "v1", **settings)) as service:
        client = service.client
        client.wait_ready(timeout=PATIENCE)
        newer = tmp_path / "newer.toml"
        newer.write_text(web_file(tmp_path, "v2", **settings))
        assert json.loads(service.cli("update", newer, "--json").stdout)[0]["profile"] == "web"
        wait_until(lambda: any(each.version == 2 and each.native_id for each in profile(client).workers))
        before = pids(client)

        service.kill()
        service.start()
        wait_until(lambda: sorted(each.health for each in profile(client).workers) == [*["healthy"] * 2, "unhealthy"])
        assert (pids(client), versions(processes)) == (before, ["v1", "v1", "v2"])
        assert (profile(client).rollout, profile(client).outdated) == ("rolling", 2)
        assert service.cli("status", "--check").returncode == 0

        (tmp_path / "ill-v2").unlink()
        client.wait_ready(timeout=PATIENCE)
        assert versions(processes) == ["v2"] * 3

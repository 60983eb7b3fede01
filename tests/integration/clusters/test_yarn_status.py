"""A pool's final status in YARN. To be SUCCEEDED after a crash, the pool must resume the same application."""

import subprocess

import pytest

from tests.integration.clusters.lab import PATIENCE
from tests.integration.clusters.trial import Trial, eventually
from tests.recovery.harness import kill_manager
from tests.support.cli import AUTOSCALER
from tests.support.workers import SLEEP, shell

pytestmark = pytest.mark.parametrize("lab", ["yarn"], indirect=True)


def final_statuses(lab, name):
    return [app["finalStatus"] for app in lab.applications(name)]


@pytest.fixture
def run(lab, name, tmp_path):
    """Starts `autoscaler run` with one worker."""
    with (tmp_path / "run.log").open("w") as log:
        started = []

        def start(command):
            file = tmp_path / "pool.toml"
            file.write_text(lab.pool_file(name, {"etl": lab.profile(command, workers=1, max_failures=1)}))
            started.append(subprocess.Popen([*AUTOSCALER, "run", file], stdout=log, stderr=log))
            return started[0]

        yield start
        for process in started:
            process.kill()
            process.wait()
    print((tmp_path / "run.log").read_text())


def test_a_pool_that_outlives_crashes_is_one_application_that_succeeds(lab, name, tmp_path):
    with Trial(lab, tmp_path, name, {"etl": {"workers": 1}}) as trial:
        [before] = trial.settled("etl").values()
        trial.service.kill()
        kill_manager(trial.service.state_dir)
        trial.service.start()
        assert trial.settled("etl")["etl-0"].native_id == before.native_id
        trial.order("etl-0", exit=0)
        trial.pool.wait_done(timeout=PATIENCE)
    assert final_statuses(lab, name) == ["SUCCEEDED"]


def test_a_job_whose_worker_fails_for_good_has_failed(lab, name, run):
    assert run(shell("exit 3")).wait(PATIENCE) == 1
    eventually(lambda: final_statuses(lab, name), ["FAILED"])


def test_a_job_whose_driver_is_killed_is_killed_with_its_workers(lab, name, run):
    driver = run(SLEEP)
    eventually(lambda: len(lab.containers(name)), 1)
    driver.kill()
    eventually(lambda: final_statuses(lab, name), ["KILLED"])
    eventually(lambda: [process for node in lab.nodes for process in lab.cluster.container_processes(node)], [])

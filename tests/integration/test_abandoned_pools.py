"""A pool that starts clears up after those that were killed with their managers and guards, and touches no other."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from autoscaler import Pool, Profile
from autoscaler.rpc.process_records import ProcessRecord, record_paths
from tests.managers.local.harness import survivors
from tests.support.cli import AUTOSCALER, autoscaler
from tests.support.service import SLEEPERS, Service
from tests.support.waiting import PATIENCE, wait_until
from tests.support.workers import SLEEP

DAEMONIZES = ("sh", "-c", "setsid env -i TEST_PROCESS_MARKER=$TEST_PROCESS_MARKER sleep 600 & exec sleep 601")


def start_and_kill(processes, *arguments):
    """Starts a job, and kills it with its manager and guard. Returns its workers' processes, folder and cgroup."""
    earlier = set(processes.all())
    with subprocess.Popen([*AUTOSCALER, *map(str, arguments)], stdout=subprocess.DEVNULL) as job:

        def sleepers():
            found = [each for each in set(processes.all()) - earlier if each.name() == "sleep"]
            return found if len(found) == 2 else None

        workers = wait_until(sleepers)
        (manager,) = set(processes.managers()) - earlier
        guard = next(child for child in manager.children() if "autoscaler-guard" in child.cmdline())
        orphan_file = next(Path(each.path) for each in guard.open_files() if each.path.endswith(".manager"))
        cgroup = json.loads(orphan_file.read_text().splitlines()[0])[2]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for each in (job, guard, manager):
                each.send_signal(number)
    wait_until(lambda: not survivors([manager, guard]))
    return workers, orphan_file.parent, cgroup


@pytest.mark.parametrize("arguments", [("run", "--", *DAEMONIZES), ("map", "--", *DAEMONIZES, ":::", "a")])
def test_two_runs_that_start_together_clear_up_a_job_with_another_tmpdir(tmp_path, processes, arguments):
    workers, folder, cgroup = start_and_kill(processes, *arguments)
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    runs = [subprocess.Popen([*AUTOSCALER, "run", "--", "true"], env=environment) for _ in range(2)]
    assert [run.wait(PATIENCE) for run in runs] == [0, 0]
    assert not survivors(workers) and not os.path.exists(cgroup)
    # Another test's pool may have taken the last step of this.
    wait_until(lambda: not (folder.exists() or record_paths("manager", folder) or record_paths("temporary", folder)))


def test_the_workers_of_a_killed_resumable_run_end_and_its_state_stays(tmp_path, processes):
    command = ("sh", "-c", f'realpath "$TMPDIR" >{tmp_path}/private; touch "$TMPDIR/left"; {DAEMONIZES[-1]}')
    workers, _, _ = start_and_kill(processes, "run", "--state-dir", tmp_path / "state", "--private-tmp", "--", *command)
    assert autoscaler("map", "--", "true", ":::", "a").returncode == 0
    assert not survivors(workers) and (tmp_path / "state" / "state.db").exists()
    assert not Path((tmp_path / "private").read_text().strip()).exists()


def test_live_and_suspended_pools_and_workers_that_await_adoption_are_spared(tmp_path, processes):
    with (
        Service(tmp_path, SLEEPERS + "workers = 1") as service,
        subprocess.Popen([*AUTOSCALER, "run", "--", *SLEEP], stdout=subprocess.DEVNULL) as run,
    ):
        wait_until(lambda: len(processes.workers()) == 2)
        service.kill()
        before, folders = set(processes.all()), set(Path(os.environ["TMPDIR"]).glob("*/*"))
        for each in before:
            each.suspend()
        assert autoscaler("run", "--", "true").returncode == 0
        assert set(processes.all()) == before and set(Path(os.environ["TMPDIR"]).glob("*/*")) == folders
        for each in before:
            each.resume()
        run.terminate()
        service.start()


def leave_record(kind, folder, content):
    """Leaves a record that no process holds, as a killed one does."""
    record = ProcessRecord(kind, folder, content)
    (path,) = record_paths(kind, folder)
    record.close()
    path.with_suffix(".draft").write_bytes(content)
    return path.with_suffix(".draft").rename(path)


def test_a_process_that_has_a_recorded_id_and_a_folder_that_a_torn_record_names_are_spared(tmp_path, processes):
    with subprocess.Popen(SLEEP, start_new_session=True) as bystander:
        earlier = psutil.Process(bystander.pid).create_time() - 100
        lines = [
            ["manager", "00ff00ff00ff00ff", ""],
            *([kind, bystander.pid, earlier] for kind in ("guard", "process")),
        ]
        records = [
            leave_record("manager", tmp_path / "gone", "\n".join(map(json.dumps, [bystander.pid, *lines])).encode()),
            leave_record("temporary", tmp_path / "gone", bytes(tmp_path)),
        ]
        with Pool({"w": Profile(SLEEP)}):
            assert not any(map(Path.exists, records))
        assert bystander.poll() is None and tmp_path.exists()
        bystander.kill()

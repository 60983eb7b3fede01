"""Steps the wall clock of the product's processes with libfaketime. The machine's clock is not touched."""

import os
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.cli import AUTOSCALER
from tests.support.service import Service
from tests.support.waiting import PATIENCE, wait_until

HOUR = 3600
# libfaketime 0.9.10 breaks Python's time.sleep.
SITECUSTOMIZE = "import select, time\ntime.sleep = lambda seconds: select.select([], [], [], seconds) and None\n"
WAITS_FOR_GO = ["env", "-u", "LD_PRELOAD", "sh", "-c", "touch up; until [ -e go ]; do sleep 0.05; done"]


@pytest.fixture
def set_clock(tmp_path, monkeypatch):
    """Puts every child process on a fake wall clock, and returns a function that sets its offset in seconds."""
    library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    if library is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Debian's libfaketime")
    offset = tmp_path / "offset"

    def set_clock(seconds):
        (tmp_path / "draft").write_text(f"{seconds:+d}\n")
        (tmp_path / "draft").replace(offset)

    set_clock(0)
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    monkeypatch.setenv("FAKETIME_TIMESTAMP_FILE", str(offset))
    for name in ("FAKETIME_NO_CACHE", "FAKETIME_DONT_FAKE_MONOTONIC", "NO_FAKE_STAT"):
        monkeypatch.setenv(name, "1")
    return set_clock


def pool_file(*keys):
    return "\n".join(
        ["[manager]", 'lease = "10m"', "[profiles.etl]", f"command = {WAITS_FOR_GO}", "memory = 64", *keys]
    )


def test_a_job_outlasts_a_step_past_its_timeout(set_clock, tmp_path):
    command = [*AUTOSCALER, "run", "--timeout", "30m", "--attempt-timeout", "30m", "--", *WAITS_FOR_GO]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        wait_until((tmp_path / "up").exists)
        set_clock(2 * HOUR)
        noticed = any("clock has jumped forward by 2h" in line for line in run.stdout)
        (tmp_path / "go").touch()
        run.communicate(timeout=PATIENCE)

    assert (noticed, run.returncode) == (True, 0)


def test_deadlines_ignore_steps_across_a_restart_and_timestamps_follow_the_correction(set_clock, tmp_path):
    with Service(tmp_path, pool_file('health = "report"', 'start_timeout = "30m"')) as service:
        client = service.client
        set_clock(HOUR)
        assert client.scale("etl", 1, ttl="30m").timestamp / 1000 == pytest.approx(time.time() + HOUR, abs=600)
        wait_until((tmp_path / "up").exists)
        set_clock(3 * HOUR)
        client.status()
        service.kill()
        set_clock(6 * HOUR)
        service.start()
        set_clock(0)

        profile = client.status().profiles["etl"]
        assert (profile.set_point, profile.workers[0].attempt, profile.states) == (1, 1, {"starting": 1})
        assert profile.expires_at == pytest.approx(time.time() + HOUR / 2, abs=600)
        client.scale("etl", 2, timestamp=int(time.time() * 1000))
        assert list(client.events(follow=False))[-1].time == pytest.approx(time.time(), abs=600)


def test_a_step_back_does_not_delay_a_ttl(set_clock, tmp_path):
    with Service(tmp_path, pool_file()) as service:
        service.client.scale("etl", 1, ttl=2)
        set_clock(-2 * HOUR)

        wait_until(lambda: service.client.status().profiles["etl"].set_point == 0)

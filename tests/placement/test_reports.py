"""Workers that report their own health."""

import asyncio
import os
import shlex
import sys

import pytest

from autoscaler import AsyncPool, AutoscalerError, Client, Pool, Profile
from tests.support.cli import AUTOSCALER, autoscaler
from tests.support.service import SLEEPERS, Service
from tests.support.waiting import PATIENCE, wait_until
from tests.support.workers import SLEEP, runs_attempt, shell, worker

pytestmark = pytest.mark.usefixtures("processes")

REPORTS = """
import os, time
from autoscaler import Client
Client().report_worker(os.environ["AUTOSCALER_WORKER_ID"], healthy=True)
time.sleep(600)
"""


def credentials(processes, name):
    environment = wait_until(lambda: processes.workers(name))[0].environ()
    return {"address": environment["AUTOSCALER_ADDRESS"], "token": environment["AUTOSCALER_TOKEN"]}


def test_a_worker_reports_to_a_program_that_has_its_own_event_loop(caplog):
    async def drive():
        async with AsyncPool({"w": Profile([sys.executable, "-c", REPORTS], health="report", workers=1)}) as pool:
            await pool.wait_ready(timeout=PATIENCE)

    asyncio.run(drive())
    assert not caplog.records


def test_a_worker_reports_from_the_command_line_under_run(tmp_path):
    file = tmp_path / "pool.toml"
    file.write_text(
        f"[profiles.w]\ncommand = '''{shlex.join(AUTOSCALER)} report-health healthy'''\nhealth = 'report'\nworkers = 1"
    )
    result = autoscaler("run", file)
    assert (result.returncode, "[w-0] w-0: healthy" in result.stdout) == (0, True), result.stderr


def test_a_token_is_good_for_its_own_attempts_reports_alone(processes):
    with Pool({"w": Profile(SLEEP, health="report", workers=2, memory=32)}) as pool:
        own = credentials(processes, "w-0")
        with Client(**own) as client, Client(own["address"], token=own["token"].replace("w-0", "w-1")) as altered:
            for call in (
                lambda: client.report_worker("w-1", healthy=True),
                lambda: client.report_worker("w-0", healthy=True, attempt=2),
                lambda: altered.report_worker("w-1", healthy=True),
                lambda: client.scale("w", 0),
                lambda: client.update({"w": Profile("true")}),
                client.status,
                client.stop,
            ):
                with pytest.raises(AutoscalerError) as refusal:
                    call()
                assert refusal.value.reason == "UNAUTHENTICATED"
            client.report_worker("w-0", healthy=True, busy=True)
            wait_until(lambda: worker(pool, "w-0").state == "busy")

            pool.abort("w-0")
            wait_until(lambda: runs_attempt(pool, "w-0", 2))
            client.report_worker("w-0", healthy=True)
            assert [each.health for each in pool.status().profiles["w"].workers] == ["unknown"] * 2


def test_a_token_outlasts_a_crash_of_the_service_and_is_not_stored(tmp_path, processes):
    with Service(tmp_path, SLEEPERS + 'health = "report"\nworkers = 1', "--log-level", "debug") as service:
        own = credentials(processes, "etl-0")
        with Client(**own, retry_for=PATIENCE) as client:
            client.report_worker("etl-0", healthy=True)
            service.client.wait_ready(timeout=PATIENCE)
            service.kill()
            service.start()
            assert worker(service.client, "etl-0").health == "unknown"
            client.report_worker("etl-0", healthy=True)
        assert worker(service.client, "etl-0").health == "healthy"
        for path in (service.log, *service.state_dir.glob("state.db*")):
            assert own["token"].encode() not in path.read_bytes()


def test_reports_go_on_after_the_program_forks(processes):
    with Pool({"w": Profile(SLEEP, health="report", workers=1, memory=32)}) as pool:
        own = credentials(processes, "w-0")
        if not (child := os.fork()):
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        with Client(**own) as client:
            client.report_worker("w-0", healthy=True)
        pool.wait_ready(timeout=PATIENCE)


def test_other_workers_get_no_token_and_no_socket_is_opened(tmp_path):
    command = shell('test -z "$AUTOSCALER_ADDRESS$AUTOSCALER_TOKEN"')
    with Pool({"w": Profile(command, workers=1, max_failures=1)}, state_dir=tmp_path) as pool:
        pool.wait_done(timeout=PATIENCE)
        assert not list(tmp_path.glob("reports.*"))

"""Workers reach their pool with no address or token of the user's."""

import subprocess
import sys

import pytest

from tests.integration.clusters.lab import PATIENCE
from tests.integration.clusters.trial import eventually
from tests.support.cli import AUTOSCALER
from tests.support.service import Service

# The second worker says that it is busy, which saves it from a scale-down that would otherwise take it first. Each
# reports again whenever the test writes a new round.
REPORTER = """
import os, pathlib, sys, time
from autoscaler import Client

with Client(retry_for=60) as pool:
    reported = None
    while True:
        if (current := pathlib.Path(sys.argv[1]).read_text()) != reported:
            name, reported = os.environ["AUTOSCALER_WORKER_ID"], current
            pool.report_worker(name, healthy=True, busy=name == "etl-1")
        time.sleep(0.2)
"""


@pytest.mark.timeout(420)  # It may start a cluster.
def test_workers_report_health_and_activity_also_after_a_restart(lab, name, tmp_path):
    rounds = lab.shared / f"{name}.round"
    rounds.write_text("1")
    command = [sys.executable, "-c", REPORTER, str(rounds)]
    profile = lab.profile(command, memory="256MiB", workers=2, health="report", grace=1)

    def workers():
        return {each.name: (each.attempt, each.health) for each in service.client.status().profiles["etl"].workers}

    with Service(tmp_path, lab.pool_file(name, {"etl": profile})) as service:
        service.client.wait_ready(timeout=PATIENCE)
        service.kill()
        service.start()
        rounds.write_text("2")
        eventually(workers, {"etl-0": (1, "healthy"), "etl-1": (1, "healthy")})
        service.client.scale("etl", 1)
        eventually(workers, {"etl-1": (1, "healthy")})
    assert f"which listens on {lab.driver_host}:" in service.log.read_text()
    eventually(lambda: lab.leftovers(name), [])


@pytest.mark.timeout(420)  # It may start a cluster.
def test_map_runs_each_input_once_on_the_cluster(lab, name, tmp_path):
    (tmp_path / "pool.toml").write_text(lab.pool_file(name, {"work": {"memory": "128MiB", **lab.profile_defaults}}))
    inputs = ["two words", "-n", "'quoted'", *map(str, range(20))]
    script = 'printf "%s %s\\n" "$AUTOSCALER_NODE" "$1"'
    command = [*AUTOSCALER, "map", tmp_path / "pool.toml", "-j2", "-k", "--", "/bin/sh", "-c", script, "sh", "{}"]

    run = subprocess.run([*command, ":::", *inputs], capture_output=True, text=True, timeout=2 * PATIENCE)

    assert run.returncode == 0, run.stderr
    nodes, printed = zip(*(line.split(" ", 1) for line in run.stdout.splitlines()), strict=True)
    assert list(printed) == inputs
    assert set(nodes) <= set(lab.nodes)
    eventually(lambda: lab.leftovers(name), [])

"""`make demo-temporal`, as a user runs it."""

import re
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.waiting import PATIENCE, wait_until

DEMO = [sys.executable, Path(__file__).parents[2] / "examples" / "temporal_demo.py"]


def demo(*limits):
    return subprocess.run([*DEMO, *limits], capture_output=True, text=True, timeout=5 * PATIENCE)


def test_the_workflow_survives_an_oom_kill_and_leaves_nothing(processes):
    result = demo()

    assert result.returncode == 0, result.stdout + result.stderr
    assert "78,498 primes below 1,000,000" in result.stdout
    largest = re.search(r"16,252,325 primes below 300,000,000: attempt (\d+), on (\S+) with 320 MiB", result.stdout)
    assert largest, result.stdout
    assert int(largest[1]) > 1
    assert f"{largest[2]} ran out of memory at 160MiB; replacing it with 320MiB" in result.stdout
    assert result.stdout.endswith("Set point 0, with 0 workers left.\n")
    assert not processes.workers()  # The fixture checks the servers too.


def test_a_failed_workflow_scales_to_zero_too(processes):
    result = demo("1")

    assert result.returncode == 1, result.stdout + result.stderr
    assert "The workflow failed: the limit must be at least 3" in result.stdout
    assert result.stdout.endswith("Set point 0, with 0 workers left.\n")
    assert not processes.workers()


def test_ending_the_demo_in_mid_workflow_leaves_nothing(processes):
    process = subprocess.Popen(DEMO, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    wait_until(processes.workers, 3 * PATIENCE)
    process.terminate()
    _, errors = process.communicate(timeout=2 * PATIENCE)

    assert process.returncode == 130, errors
    assert "workflow_pool.py" not in errors
    assert not processes.workers()


def test_the_temporal_server_listens_on_loopback_only(temporal_address):
    port = temporal_address.rpartition(":")[2]
    (server,) = (child for child in psutil.Process().children() if port in child.cmdline())
    assert {each.laddr.ip for each in server.net_connections() if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

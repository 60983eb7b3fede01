"""An unexpected error in any step of a container's life is logged once, and the container still ends.

`Manager.close` checks the log.
"""

import math

import psutil
import pytest

from autoscaler.model.protocol import ExitStatus, Shipment
from tests.managers.local.harness import survivors
from tests.support.waiting import wait_until
from tests.support.workers import SLEEP, shell

pytestmark = pytest.mark.parametrize("mode", ["watch"], indirect=True)

MEMORY_MB = 128
PROCESSES = "local.process.linux:LinuxProcesses"
LIMIT = "local.memory.watched_limit:WatchedLimit"


@pytest.fixture
def manager(start):
    """Has memory for only one container, so a stranded one would keep the next from starting."""
    return start(memory_mb=MEMORY_MB)


@pytest.fixture
def shipments(tmp_path):
    (tmp_path / "data").touch()
    return (Shipment(str(tmp_path / "data"), "data", archive=False),)


@pytest.mark.parametrize(
    "method",
    [
        "local.file_cache:FileCache._acquire_copy",
        "local.ports:Ports.take",
        "local.output:Output.__init__",
        "local.container:Container.__init__",
        f"{PROCESSES}.started",
    ],
)
def test_an_error_in_localizing_or_launching_fails_only_that_container(manager, shipments, method):
    manager.inject_fault(method)
    exit = manager.run(SLEEP, MEMORY_MB, shipments=shipments, needs_port=True)
    assert exit.status == ExitStatus.INVALID and "RuntimeError: injected fault" in exit.diagnostics
    assert psutil.Process(manager.process.pid).children() == [manager.guard()]
    assert manager.run(("cat", "data"), MEMORY_MB, shipments=shipments).status == 0
    wait_until(lambda: not list((manager.run_dir / "shipments").glob("worker-*")))


@pytest.mark.parametrize(
    "method",
    [
        "logs.store:Logs.write",
        f"{PROCESSES}.kill",
        f"{PROCESSES}.forget",
        "local.output:Output.finish",
        "logs.store:Logs.end",
        f"{LIMIT}.final_sample",
        "local.container:Container._classify_exit",
        f"{LIMIT}.release",
        "local.file_cache:FileCache.release",
    ],
)
def test_an_error_in_cleaning_up_does_not_hide_the_exit(manager, method):
    manager.inject_fault(method)
    assert manager.run(shell("echo out; exit 3"), MEMORY_MB).status == 3
    assert manager.run(("true",), MEMORY_MB).status == 0


def test_an_error_in_replacing_the_guard_is_made_good_at_the_next_launch(manager):
    guard = manager.guard()
    manager.inject_fault("local.host:Host.ensure_guard")
    guard.kill()
    wait_until(lambda: not guard.is_running())
    assert manager.run(("true",), MEMORY_MB).status == 0
    assert manager.guard()


def test_a_memory_limit_is_still_enforced_after_samples_fail(manager):
    manager.inject_fault(f"{LIMIT}.sample", calls=3)
    assert manager.run(shell("x=$(yes | head -c 100000000); sleep 600"), 16).out_of_memory


@pytest.mark.parametrize("method", [f"{PROCESSES}.kill", f"{PROCESSES}.refresh"])
def test_a_process_that_cleanup_keeps_missing_ends_with_the_manager(manager, method):
    manager.inject_fault(method, calls=math.inf)
    key = manager.request(shell("sleep 600 & echo $!; exit 3"), MEMORY_MB)
    assert manager.exit(key).status == 3
    left_behind = manager.printed_processes(key)
    manager.close()
    assert survivors(left_behind) == []

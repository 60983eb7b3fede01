"""`Pool(state_dir=…)` recovers as a service does."""

import signal
import subprocess
import sys

import pytest

from autoscaler import AutoscalerError, Pool, Profile, Refused
from autoscaler.api import pool as pool_module
from autoscaler.model.errors import Reason
from tests.recovery.harness import FINISH, RUN_OUT_OF_MEMORY
from tests.support.waiting import PATIENCE

PROGRAM = """
import sys
from autoscaler import Pool, Profile
pool = Pool({"etl": Profile(command=sys.argv[2:], memory="64MiB")}, state_dir=sys.argv[1])
pool.scale("etl", 3)
pool.wait_ready()
print("ready", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def new_pool(tmp_path, witnesses):
    profiles = {"etl": Profile(command=witnesses.command, memory="64MiB", workers=1)}
    return lambda: Pool(profiles, name="nightly", state_dir=tmp_path / "state")


@pytest.mark.parametrize("killed", [True, False])
def test_workers_outlive_a_program_that_does_not_stop_them(tmp_path, witnesses, new_pool, killed):
    command = [sys.executable, "-c", PROGRAM, tmp_path / "state", *witnesses.command]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:
        assert program.stdout.readline() == "ready\n"
        if killed:
            program.kill()
    kept = witnesses.running("etl-0")
    witnesses.end("etl-1", FINISH)
    witnesses.end("etl-2", RUN_OUT_OF_MEMORY)
    with new_pool() as pool:
        pool.wait_ready(timeout=PATIENCE)
        first, last = witnesses.exactly("etl-0", "etl-2")
        assert (first, last.memory_mb) == (kept, 128)


def test_detach_hands_the_workers_to_the_next_pool(witnesses, new_pool, processes):
    with new_pool() as pool:
        pool.scale("etl", 2)
        running = witnesses.exactly("etl-0", "etl-1")
        with pytest.raises(AutoscalerError, match="pool nightly") as error:
            new_pool().status()
        assert error.value.reason is Reason.STATE_IN_USE
        pool.detach()
    with pytest.raises(AutoscalerError, match="left its workers running"):
        pool.scale("etl", 0)
    with new_pool() as pool:
        pool.wait_ready(timeout=PATIENCE)
        assert witnesses.exactly("etl-0", "etl-1") == running
    assert not processes.workers() and not processes.managers()


def test_a_signal_handler_may_detach_a_pool_as_it_starts(witnesses, new_pool, monkeypatch):
    with new_pool() as pool:
        running = witnesses.exactly("etl-0")
        pool.detach()

    class Interrupted(pool_module.Runtime):
        def __init__(self, config):
            super().__init__(config)
            signal.raise_signal(signal.SIGUSR1)

    pool = new_pool()
    earlier = signal.signal(signal.SIGUSR1, lambda *_: pool.detach())
    try:
        with monkeypatch.context() as patch, pytest.raises(Refused):
            patch.setattr(pool_module, "Runtime", Interrupted)
            pool.status()
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    with new_pool():
        assert witnesses.exactly("etl-0") == running


def test_detach_needs_a_state_folder():
    with pytest.raises(Refused, match="state_dir"):
        Pool({"etl": Profile("work")}).detach()

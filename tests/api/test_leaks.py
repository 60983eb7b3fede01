"""However a client program or its manager ends, no worker is leaked or duplicated."""

from __future__ import annotations

import signal
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from autoscaler import OutputLine, Pool, Profile
from tests.support.processes import Processes
from tests.support.waiting import PATIENCE, wait_until
from tests.support.workers import SLEEP, shell, worker

PRELUDE = """
import os, signal, sys, time
from autoscaler import Pool, Profile
signal.signal(signal.SIGINT, signal.default_int_handler)
profiles = {"w": Profile(["sh", "-c", "sleep 600 & wait"], workers=2, memory=32)}
def ready(pool):
    pool.wait_ready()
    print("ready", flush=True)
"""
WAITS = """
    with Pool(profiles) as pool:
        ready(pool)
        pool.wait_done()
"""


@contextmanager
def client_program(source: str) -> Iterator[subprocess.Popen[str]]:
    """Runs a program that owns a pool, and yields its process once the workers are ready."""
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout and process.stdout.readline() == "ready\n"
            yield process
        finally:
            process.kill()


def test_an_exception_in_the_block_leaves_nothing(processes: Processes) -> None:
    with pytest.raises(KeyError), Pool({"w": Profile(shell("sleep 600 & wait"), workers=2, memory=32)}):
        wait_until(lambda: len(processes.workers()) == 4)
        raise KeyError
    assert not processes.all()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_a_signal_to_the_client_program_leaves_nothing(number: signal.Signals, processes: Processes) -> None:
    with client_program(WAITS) as process:
        assert processes.workers()
        process.send_signal(number)
        assert process.wait(PATIENCE) == -number
    if number is not signal.SIGINT:
        wait_until(lambda: not processes.all())
    assert not processes.all()


def test_a_second_ctrl_c_cuts_the_grace_short(processes: Processes, tmp_path: Path) -> None:
    source = f"""
        script = "trap 'touch asked' TERM; touch trapped; while :; do sleep 0.05; done"
        with Pool(dict(w=Profile(["sh", "-c", script], workers=1, grace=600, cwd={str(tmp_path)!r}))) as pool:
            ready(pool)
            pool.wait_done()
    """
    with client_program(source) as process:
        for marker in ("trapped", "asked"):
            wait_until((tmp_path / marker).exists)
            process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == -signal.SIGINT
    assert not processes.all()


def test_a_fork_that_outlives_a_killed_client_program_keeps_no_worker_alive(processes: Processes) -> None:
    source = """
        with Pool(profiles) as pool:
            pool.wait_ready()
            if not (child := os.fork()):
                sys.stdin.read()
                os._exit(0)
            ready(pool)
            print(child, flush=True)
            pool.wait_done()
    """
    with client_program(source) as process:
        assert process.stdout
        child = int(process.stdout.readline())
        process.kill()
        wait_until(lambda: [each.pid for each in processes.all()] == [child])


def test_a_client_program_that_never_stops_its_pool_leaves_nothing(processes: Processes) -> None:
    with client_program("ready(Pool(profiles))") as process:
        assert process.wait(PATIENCE) == 0
    assert not processes.all()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_the_pool_recovers_from_the_death_of_its_manager(number: signal.Signals, processes: Processes) -> None:
    lines: list[OutputLine] = []
    command = shell("echo $AUTOSCALER_ATTEMPT $$; exec sleep 600")
    names = ("w-0", "w-1")

    def started(name: str) -> list[tuple[int, ...]]:
        return [tuple(map(int, line.text.split())) for line in list(lines) if line.worker == name]

    with Pool({"w": Profile(command, workers=2, memory=32)}, on_output=lines.append) as pool:
        for generation in (1, 2, 3):
            wait_until(lambda count=generation: all(len(started(name)) == count for name in names))
            pool.wait_ready(timeout=PATIENCE)
            assert {each.pid for each in processes.workers()} == {started(name)[-1][1] for name in names}
            if generation < 3:
                (manager,) = processes.managers()
                manager.send_signal(number)
        assert [worker(pool, name).failures for name in names] == [0, 0]
    for name in names:
        # An attempt number is skipped if its request went to the dying manager.
        first, second, third = (attempt for attempt, _ in started(name))
        assert first < second < third
    assert not processes.all()


def test_stopping_just_after_the_manager_was_killed_leaves_nothing(processes: Processes) -> None:
    with Pool({"w": Profile(SLEEP, workers=2, memory=32)}) as pool:
        pool.wait_ready(timeout=PATIENCE)
        processes.managers()[0].kill()
    assert not processes.workers()

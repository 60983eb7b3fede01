from __future__ import annotations

import os
import threading
from pathlib import Path

import pytest

from autoscaler import AutoscalerError, OutputLine, Pool, Profile, Refused, WaitTimeout, WorkerFailed
from autoscaler.model.errors import Reason
from tests.support.processes import Processes
from tests.support.waiting import PATIENCE, wait_until
from tests.support.workers import SLEEP, python, runs_attempt, shell, worker

pytestmark = pytest.mark.usefixtures("processes")


@pytest.mark.parametrize("enforcement", ["cgroup", "watch"])
def test_a_worker_grows_until_it_fits(enforcement: str) -> None:
    # The "watch" enforcement samples memory, so a worker over its limit must stay alive until the next sample.
    command = python("""
        data = b'x' * (300 << 20)
        if int(os.environ['AUTOSCALER_MEMORY_MB']) < 300:
            time.sleep(600)
    """)
    pool = Pool({"w": Profile(command, memory=64, max_memory=400)}, manager={"memory_enforcement": enforcement})
    try:
        pool.status()
    except AutoscalerError as error:
        if enforcement == "cgroup" and error.reason is Reason.UNSUPPORTED and os.environ.get("CI") != "true":
            pytest.skip(str(error))
        raise
    with pool:
        pool.scale("w", 1)
        pool.wait_done(timeout=PATIENCE)
        assert enforcement in pool.status().memory_enforcement
        assert worker(pool, "w-0").failures == 0
    assert [event.memory_mb for event in pool.events(follow=True) if event.kind == "exited"] == [64, 128, 256, 400]


def test_running_out_of_memory_at_the_cap_fails_and_says_so() -> None:
    command = python("print('loading', file=sys.stderr, flush=True); data = b'x' * (300 << 20); time.sleep(600)")
    with Pool({"w": Profile(command, workers=1, memory=32, max_memory=64, max_failures=1)}) as pool:
        with pytest.raises(WorkerFailed, match=r"(?s)w-0.*memory.*loading") as failure:
            pool.wait_done(timeout=PATIENCE)
        assert "64" in str(failure.value)


def test_a_crash_loop_fails_with_its_code_and_stderr_until_it_is_rerun(tmp_path: Path) -> None:
    command = shell("test -e input || { echo no input >&2; exit 3; }")
    with Pool({"w": Profile(command, workers=1, cwd=tmp_path, max_failures=2)}) as pool:
        with pytest.raises(WorkerFailed, match=r"(?s)w-0.*3.*no input"):
            pool.wait_done(timeout=PATIENCE)
        attempts = worker(pool, "w-0").attempt
        (tmp_path / "input").touch()
        pool.rerun("w")
        pool.wait_done(timeout=PATIENCE)
        assert worker(pool, "w-0").attempt == attempts + 1


def test_what_does_not_fit_waits_and_says_why(processes: Processes) -> None:
    with Pool({"w": Profile(SLEEP, workers=3, memory=100)}, manager={"memory": 250}) as pool:
        wait_until(lambda: pool.status().profiles["w"].ready == 2 and "MiB" in worker(pool, "w-2").waiting_for)
        assert "MiB" in pool.status().profiles["w"].waiting_for
        with pytest.raises(WaitTimeout, match=r"w has 2 of 3 workers ready, and waits on w-2: .*MiB"):
            pool.wait_ready(timeout=0.01)
        with pytest.raises(Refused, match="no running container"):
            pool.preempt("w-2")
        assert len(processes.workers()) == 2


@pytest.mark.parametrize(("fault", "status"), [("preempt", -102), ("abort", -100)])
def test_a_disrupted_worker_is_replaced_without_counting_a_failure(
    fault: str, status: int, processes: Processes
) -> None:
    with Pool({"w": Profile(SLEEP, workers=1, memory=64)}) as pool:
        pool.wait_ready(timeout=PATIENCE)
        getattr(pool, fault)("w-0")
        wait_until(lambda: runs_attempt(pool, "w-0", 2))
        replacement = worker(pool, "w-0")
        assert (replacement.failures, replacement.memory_mb) == (0, 64)
        assert [each.pid for each in processes.workers()] == [int(replacement.native_id)]
        assert [event.exit_status for event in pool.events() if event.kind == "exited"] == [status]


def test_directives_define_scale_and_remove_profiles(processes: Processes) -> None:
    with Pool({"w": Profile(SLEEP, memory=32)}) as pool:
        pool.apply("1000.big=2,w+(memory=64MiB)")
        pool.wait_ready(timeout=PATIENCE)
        assert [each.environ()["AUTOSCALER_MEMORY_MB"] for each in processes.workers()] == ["64", "64"]
        assert pool.apply("1000.big=2,w+(memory=64MiB)")[0].repeated
        with pytest.raises(Refused):
            pool.apply("2000.w=1", "2000.unknown=1")
        assert pool.status().profiles["w"].set_point == 0
        pool.remove("big")
        wait_until(lambda: "big" not in pool.status().profiles)
        assert not processes.workers()


def test_a_set_point_returns_to_zero_after_its_ttl(processes: Processes) -> None:
    with Pool({"w": Profile(SLEEP, memory=32)}) as pool:
        assert pool.scale("w", 2, ttl=0.2).set_point == 2
        wait_until(lambda: pool.status().profiles["w"].set_point == 0)
        pool.wait_ready(timeout=PATIENCE)
        assert not processes.workers()


def test_events_resume_from_a_cursor_and_end_when_the_pool_stops() -> None:
    followed = []
    with Pool({"w": Profile(SLEEP, memory=32)}) as pool:
        follower = threading.Thread(target=lambda: followed.extend(pool.events(follow=True)))
        follower.start()
        pool.scale("w", 1)
        pool.wait_ready(timeout=PATIENCE)
        so_far = list(pool.events())
        with pytest.raises(Refused, match="the latest event"):
            next(pool.events(10_000, follow=True))
    follower.join(PATIENCE)
    assert not follower.is_alive()
    assert followed == so_far + list(pool.events(so_far[-1].sequence))
    assert [event.sequence for event in followed] == list(range(1, len(followed) + 1))
    assert followed[-1].kind == "exited"


def test_logs_are_followed_until_the_attempt_ends(tmp_path: Path) -> None:
    command = shell("echo one; until test -e go; do sleep 0.01; done; printf two >&2")
    with Pool({"w": Profile(command, workers=1, cwd=tmp_path)}) as pool:
        pool.wait_ready(timeout=PATIENCE)
        lines = pool.logs("w-0", follow=True)
        assert next(lines) == OutputLine("w-0", "one")
        (tmp_path / "go").touch()
        assert list(lines) == [OutputLine("w-0", "two", stderr=True)]
        assert [line.text for line in pool.logs("w-0")] == ["one", "two"]


def test_on_output_gets_every_line_by_the_time_the_pool_has_stopped() -> None:
    lines: list[OutputLine] = []
    with Pool({"w": Profile(shell("seq 20000; printf end"), workers=3, memory=32)}, on_output=lines.append) as pool:
        pool.wait_done(timeout=PATIENCE)
    for name in ("w-0", "w-1", "w-2"):
        assert [line.text for line in lines if line.worker == name] == [*map(str, range(1, 20001)), "end"]


def test_on_output_may_stop_the_pool(processes: Processes) -> None:
    pool = Pool({"w": Profile(shell("echo found; exec sleep 600"), workers=2)}, on_output=lambda line: pool.stop())
    with pool, pytest.raises(Refused, match="stopped"):
        pool.wait_done(timeout=PATIENCE)
    assert not processes.all()


def test_memory_above_the_machine_is_refused_before_anything_starts(tmp_path: Path, processes: Processes) -> None:
    profiles = {
        "small": Profile(("touch", str(tmp_path / "ran")), workers=1),
        "huge": Profile(SLEEP, memory="900GiB", max_memory="900GiB"),
    }
    with pytest.raises(ValueError, match=r"huge.*memory"), Pool(profiles, manager={"memory": "1GiB"}):
        pass
    assert not (tmp_path / "ran").exists()
    assert not processes.all()


def test_a_set_point_of_100_000_waits_and_stops_cleanly(processes: Processes) -> None:
    with Pool({"w": Profile(SLEEP, memory=100, max_workers=100_000)}, manager={"memory": 200}) as pool:
        pool.scale("w", 100_000)
        wait_until(lambda: pool.status(workers=False).profiles["w"].ready == 2)
        assert pool.status(workers=False).profiles["w"].states["pending"] == 99_998
    assert pool.status(workers=False).state == "stopped"
    assert not processes.all()

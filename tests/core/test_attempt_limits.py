"""`attempt_timeout` and `fatal_exit_codes`."""

import pytest

from autoscaler.config.inheritance import resolve
from autoscaler.config.profile import Profile
from autoscaler.core.commands import FailAttempt, Rerun, UpdateProfiles
from autoscaler.core.state.ledger import StopReason
from autoscaler.model.protocol import Capability, ContainerState, ContainerStatus, ExitStatus, ManagerInfo
from tests.core.harness import Harness, running


def update(pool, **settings):
    pool.settings |= settings
    pool.execute(UpdateProfiles(resolve({"etl": Profile(**pool.settings)})))


def exits(pool):
    return [each for each in pool.events if each.kind == "exited"]


def test_the_timeout_counts_from_each_start_and_not_from_the_wait():
    pool = Harness(workers=1, attempt_timeout=60, max_failures=2)
    for attempt in (1, 2):
        pool.advance(100)
        pool.start(0, state=ContainerState.STARTING)
        pool.advance(100)
        pool.start(0)
        pool.advance(59)
        assert len(pool.releases) == attempt - 1
        pool.advance(1)
        assert len(pool.releases) == attempt
        pool.end(0)
    assert pool.states == {"failed": 1} and pool.sizes == [256, 256]
    assert pool.status().replacements == {"attempt_timeout": 1}
    assert exits(pool)[-1].message == "etl-0 was stopped, since it ran for longer than attempt_timeout, 1m"


@pytest.mark.parametrize("exit", [{"status": 0}, {"status": 64}, {"status": 1, "stderr_tail": "MemoryError"}])
def test_how_a_worker_takes_the_stop_signal_does_not_change_the_cause(exit):
    pool = running(1, attempt_timeout=60, fatal_exit_codes=[64])
    pool.advance(60)
    pool.end(0, **exit)
    assert (exits(pool)[0].cause, pool.states, pool.sizes) == ("attempt_timeout", {"pending": 1}, [256, 256])


def test_the_timeout_and_its_cause_survive_restarts():
    pool = running(1, attempt_timeout=60)
    pool.advance(40)
    pool.restart()
    pool.advance(20)
    assert pool.released == [0]
    pool.restart()
    pool.end(0, 0)
    assert exits(pool)[0].cause == "attempt_timeout"


def test_a_new_timeout_applies_to_running_workers():
    pool = running(1)
    pool.advance(100)
    update(pool, attempt_timeout=60)
    assert pool.released == [0]
    update(pool, attempt_timeout=None)
    pool.end(0)
    assert exits(pool)[0].cause == "attempt_timeout"


def test_the_timeout_leaves_earlier_deadlines_alone():
    pool = running(1, attempt_timeout=60, ready_after=5)
    pool.advance(5)
    assert pool.states == {"running": 1}


def test_a_draining_worker_times_out_and_is_not_replaced():
    pool = running(1, attempt_timeout=60)
    pool.report(0, busy=True)
    pool.scale(0)
    pool.advance(60)
    assert pool.released == [0]
    pool.end(0)
    assert len(pool.requests) == 1


def test_an_old_version_times_out_while_its_replacement_waits():
    pool = running(1, attempt_timeout=60)
    update(pool, command=["new"])
    pool.advance(60)
    assert pool.releases == [1] and pool.states == {"pending": 1}


@pytest.mark.parametrize("exit_code", [None, 64])
def test_either_failure_of_a_new_version_fails_the_rollout_and_not_the_worker(exit_code):
    pool = running(1, attempt_timeout=60, fatal_exit_codes=[64], min_healthy=0, max_surge=0, ready_after=100)
    update(pool, command=["new"])
    pool.end(0)
    pool.run(0, exit_code or ExitStatus.KILLED_BY_CONTROLLER, seconds=0 if exit_code else 60)
    assert (pool.status().rollout, pool.states, pool.request(0).launch.command) == ("paused", {"pending": 1}, ("work",))


def test_the_time_for_which_a_gang_holds_room_does_not_count():
    manager = ManagerInfo("test", capabilities=frozenset({Capability.PLACEHOLDERS}))
    pool = Harness(manager=manager, workers=2, gang="hard", attempt_timeout=60)
    pool.observe(ContainerStatus(1, ContainerState.STARTING, "a"))
    pool.advance(300)
    assert not pool.releases and pool.states == {"reserved": 1, "pending": 1}


def test_a_task_queue_may_time_out_an_attempt_of_a_profile_that_has_no_timeout():
    pool = running(1)
    pool.execute(FailAttempt("etl-0", 1, StopReason.ATTEMPT_TIMEOUT))
    pool.end(0)
    assert exits(pool)[0].cause == "attempt_timeout"


@pytest.mark.parametrize("restart", ["on-failure", "always"])
def test_a_fatal_code_fails_the_worker_at_once_until_a_rerun(restart):
    pool = Harness(workers=1, fatal_exit_codes=[64], restart=restart)
    pool.run(0, 65)
    pool.run(0, 64)
    pool.advance(3600)
    assert pool.states == {"failed": 1} and len(pool.requests) == 2
    assert pool.events[-1].message.endswith("it exited with code 64, which is one of fatal_exit_codes")
    pool.execute(Rerun("etl"))
    assert pool.states == {"pending": 1}


@pytest.mark.parametrize(
    ("exit", "cause"),
    [
        ({"status": 1, "stderr_tail": "MemoryError"}, "crashed"),
        ({"status": 137}, "crashed"),
        ({"status": 137, "out_of_memory": True}, "out_of_memory"),
    ],
)
def test_only_an_oom_kill_outranks_a_fatal_code(exit, cause):
    pool = Harness(workers=1, fatal_exit_codes=[1, 137])
    pool.run(0, **exit)
    assert (exits(pool)[0].cause, pool.states) == (cause, {"failed" if cause == "crashed" else "pending": 1})


def test_fatal_codes_do_not_count_against_a_node():
    pool = Harness(workers=5, fatal_exit_codes=[64])
    pool.start(4, node="b")
    for index in range(4):
        pool.run(index, 64, node="a")
    assert not pool.core.avoided_nodes

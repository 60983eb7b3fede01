"""Rolling updates."""

import math
from fractions import Fraction

import pytest

from autoscaler.config.inheritance import resolve
from autoscaler.config.profile import Profile, ResolvedProfile
from autoscaler.core.commands import Rerun, UpdateProfiles, WorkerHeartbeat
from autoscaler.core.reconcile.rollout import bounds
from autoscaler.model.errors import Refused, WorkerFailed
from autoscaler.model.protocol import Node
from tests.core.harness import running
from tests.core.stage import Stage, serving

crashes = pytest.mark.parametrize("crashing", [False, True], ids=["steady", "restart_at_every_step"])


def roll(pool: Stage) -> tuple[int, int]:
    """Sees a rollout through. Returns the fewest containers that were healthy, and the most that existed."""
    seen = [(len(pool.healthy()), len(pool.existing()))]
    while pool.step():
        seen.append((len(pool.healthy()), len(pool.existing())))
        assert len(seen) < 1000
    return min(healthy for healthy, _ in seen), max(existing for _, existing in seen)


@pytest.mark.parametrize(
    ("workers", "min_healthy", "max_surge", "expected"),
    [(25, 0.28, 0, (7, 25)), (25, 1, 0.16, (25, 29)), (3, 0.6, 0, (2, 3)), (1, 1, 1, (1, 2)), (4, 1, 0, (4, 5))],
)
def test_the_bounds_are_exact(workers, min_healthy, max_surge, expected):
    assert bounds(ResolvedProfile(min_healthy=min_healthy, max_surge=max_surge), workers) == expected


def test_25_workers_at_0_28_keep_7():
    pool = serving(25, min_healthy=0.28, max_surge=0)
    pool.update("v2")
    assert roll(pool) == (7, 25)


@pytest.mark.parametrize(("workers", "min_healthy"), [(1, 0.5), (3, 1), (3, 0.9)])
def test_bounds_that_leave_no_room_allow_one_extra(workers, min_healthy):
    pool = serving(workers, min_healthy=min_healthy, max_surge=0)
    pool.update("v2")
    assert roll(pool) == (workers, workers + 1)
    assert pool.versions() == ["v2"] * workers


@crashes
@pytest.mark.parametrize("max_surge", ["0", "0.4", "1"])
@pytest.mark.parametrize("min_healthy", ["0", "0.6", "1"])
def test_a_rollout_ends_within_its_bounds(min_healthy, max_surge, crashing):
    pool = serving(5, min_healthy=float(min_healthy), max_surge=float(max_surge), crashing=crashing)
    pool.update("v2")
    assert (pool.status().rollout, pool.status().outdated, pool.is_ready()) == ("rolling", 5, False)
    fewest, most = roll(pool)
    assert fewest >= math.ceil(5 * Fraction(min_healthy))
    assert most <= max(math.floor(5 * (1 + Fraction(max_surge))), 6 if min_healthy == "1" else 0)
    assert (pool.versions(), len(pool.requests), pool.is_ready()) == (["v2"] * 5, 10, True)
    assert (pool.status().version, pool.status().rollout, pool.status().outdated) == (2, "", 0)


@pytest.mark.parametrize("health", ["running", "report", "http"])
def test_a_restart_while_the_first_new_worker_starts_stops_no_second_old_one(health):
    pool = serving(3, min_healthy=0.6, max_surge=0, health=health)
    pool.update("v2", ready_after=5)
    pool.finish(*pool.stopping())
    pool.grant(*pool.pending())
    pool.restart()
    pool.tell(*pool.kept("v1"), healthy=True)
    assert (len(pool.released), pool.versions()) == (1, ["v1", "v1", "v2"])


@crashes
@pytest.mark.parametrize("health", ["report", "tcp"])
def test_another_update_removes_an_unhealthy_new_worker_and_the_rollout_ends(health, crashing):
    pool = serving(1, health=health, crashing=crashing)
    pool.update("v2")
    (sick,) = pool.pending()
    pool.grant(sick)
    pool.tell(sick, healthy=False)
    pool.update("v3")
    assert pool.stopping() == [sick]
    assert roll(pool) == (1, 2)
    assert (pool.versions(), pool.is_ready()) == (["v3"], True)


@pytest.mark.parametrize("health", ["running", "report", "http"])
def test_a_restart_with_three_healthy_old_and_three_starting_new_workers_stops_nothing(health):
    pool = serving(3, health=health)
    pool.update("v2", ready_after=5)
    pool.grant(*pool.pending())
    pool.restart()
    pool.tell(*pool.kept("v1"), healthy=True)
    assert (pool.releases, pool.versions(), pool.status().ready) == ([], ["v1"] * 3 + ["v2"] * 3, 3)


@crashes
@pytest.mark.parametrize("health", ["tcp", "http"])
def test_with_probe_only_health_and_no_surge_a_rollout_ends(health, crashing):
    pool = serving(3, health=health, min_healthy=0.6, max_surge=0, crashing=crashing)
    pool.update("v2")
    assert roll(pool) == (2, 3)
    assert (pool.versions(), pool.is_ready()) == (["v2"] * 3, True)


def test_unhealthy_old_workers_go_first_and_never_count_against_the_minimum():
    pool = serving(4, min_healthy=0.75, max_surge=0)
    sick = pool.kept()[2:]
    pool.tell(*sick, healthy=False)
    pool.update("v2")
    assert pool.stopping() == sick
    assert roll(pool) == (2, 4)
    assert pool.versions() == ["v2"] * 4


def test_an_update_rescues_a_pool_that_is_all_unhealthy():
    pool = serving(3)
    pool.tell(*pool.kept(), healthy=False)
    pool.update("v2")
    assert (pool.converge().versions(), pool.is_ready()) == (["v2"] * 3, True)


def fail_a_new_worker(pool: Stage) -> None:
    pool.finish(*pool.stopping())
    new = pool.pending()[0]
    pool.grant(new)
    pool.finish(new, status=3, stderr_tail="no such table")


@crashes
@pytest.mark.parametrize("limits", [{"max_surge": 0}, {"min_healthy": 0.6, "max_surge": 0}])
@pytest.mark.parametrize("resume", [lambda pool: pool.execute(Rerun("etl")), lambda pool: pool.update("v2")])
def test_a_failing_version_pauses_the_rollout_until_it_is_resumed(resume, limits, crashing):
    pool = serving(3, crashing=crashing, **limits)
    pool.update("v2")
    fail_a_new_worker(pool)
    assert (pool.converge().versions(), pool.status().rollout) == (["v1"] * 3, "paused")
    assert [worker.failures for worker in pool.status().workers] == [0, 0, 0]
    with pytest.raises(WorkerFailed, match=r"(?s)is paused.*code 3.*no such table"):
        pool.is_ready()
    resume(pool)
    assert (pool.converge().versions(), pool.is_ready()) == (["v2"] * 3, True)


@crashes
def test_workers_that_failed_for_good_keep_no_other_worker_doubled(crashing):
    pool = serving(3, max_surge=0, max_failures=1, on_update_failure="rollback", crashing=crashing)
    pool.update("v2")
    pool.serve(*pool.pending())
    fail_a_new_worker(pool)
    pool.finish(pool.request(2), status=3)
    assert (pool.converge().versions(), pool.status().rollout) == (["v1"] * 2, "rolled_back")


def test_an_unhealthy_successor_that_is_given_up_frees_its_turn_to_be_replaced():
    pool = serving(3, unhealthy_timeout=10, max_surge=0)
    pool.update("v2")
    (new,) = pool.pending()
    pool.restart()  # With the old workers' health unknown, none of them may stop.
    pool.serve(new)
    pool.tell(new, healthy=False)
    pool.advance(10)
    assert (pool.converge().status().rollout, pool.kept()) == ("paused", pool.requests[:3])
    pool.tell(ill := pool.request(2), healthy=False)
    pool.advance(10)
    assert pool.stopping() == [ill]


def test_what_starts_during_a_pause_runs_the_last_good_version():
    pool = serving(2, max_surge=0)
    pool.update("v2")
    fail_a_new_worker(pool)
    pool.scale(3)
    assert pool.converge().versions() == ["v1"] * 3


def test_a_version_that_never_gets_healthy_pauses_the_rollout_at_start_timeout():
    pool = serving(1, start_timeout=20)
    pool.update("v2")
    pool.grant(*pool.pending())
    pool.advance(20)
    assert (pool.converge().status().rollout, pool.kept()) == ("paused", pool.requests[:1])


@crashes
def test_a_failing_version_is_rolled_back_if_so_configured(crashing):
    pool = serving(3, max_surge=0, on_update_failure="rollback", crashing=crashing)
    pool.update("v2")
    pool.serve(*pool.pending())
    fail_a_new_worker(pool)
    assert roll(pool) == (3, 4)
    assert (pool.versions(), pool.status().version, pool.status().rollout) == (["v1"] * 3, 1, "rolled_back")
    with pytest.raises(WorkerFailed, match="is rolled back"):
        pool.is_ready()
    pool.scale(3)
    assert pool.is_ready()


@crashes
@pytest.mark.parametrize("final", ["v1", "v3"])
@pytest.mark.parametrize("steps", range(6))
def test_a_newer_update_supersedes_a_running_one(steps, final, crashing):
    pool = serving(3, max_surge=0.7, crashing=crashing)
    pool.update("v2")
    for _ in range(steps):
        pool.step()
    pool.update(final)
    fewest, most = roll(pool)
    assert fewest >= 3
    assert most <= 5
    assert (pool.versions(), pool.is_ready()) == ([final] * 3, True)


@crashes
@pytest.mark.parametrize("set_point", [0, 2, 7])
@pytest.mark.parametrize("steps", range(4))
def test_scaling_goes_on_during_a_rollout(steps, set_point, crashing):
    pool = serving(4, min_healthy=0.5, max_surge=0.5, crashing=crashing)
    pool.update("v2")
    for _ in range(steps):
        pool.step()
    pool.scale(set_point)
    assert (pool.converge().versions(), pool.is_ready()) == (["v2"] * set_point, True)


def test_a_scale_down_keeps_the_workers_whose_old_containers_still_serve():
    pool = serving(4, min_healthy=0.5, max_surge=0.5)
    pool.update("v2")
    pool.scale(2)
    assert roll(pool)[0] >= 1


def test_the_surge_shrinks_with_the_set_point():
    pool = serving(10, max_surge=0.2)
    pool.update("v2")
    pool.tell(pool.kept("v1")[-1], healthy=False)
    pool.scale(9)
    assert (len(pool.kept()), len(pool.healthy())) == (10, 9)
    assert pool.converge().versions() == ["v2"] * 9


@crashes
def test_a_new_worker_that_runs_out_of_memory_grows_and_the_rollout_goes_on(crashing):
    pool = serving(2, max_surge=0, crashing=crashing)
    pool.update("v2")
    (new,) = pool.pending()
    pool.grant(new)
    pool.finish(new, status=-104)
    assert pool.status().rollout == "rolling"
    assert roll(pool) == (2, 3)
    assert [each.memory_mb for each in pool.kept("v2")] == [512, 256]


def test_an_old_worker_that_runs_out_of_memory_comes_back_larger_and_new():
    pool = serving(2, max_surge=0)
    pool.update("v2")
    pool.finish(pool.kept("v1")[1], status=-104)
    assert (pool.request(1).memory_mb, pool.request(1).launch.command) == (512, ("v2",))


def test_done_workers_are_left_alone_and_out_of_the_counts():
    pool = serving(4, min_healthy=0.5, max_surge=0)
    pool.finish(*pool.kept()[:2], status=0)
    pool.update("v2")
    assert roll(pool) == (1, 2)
    assert (pool.states, pool.versions(), pool.is_ready()) == ({"done": 2, "running": 2}, ["v2"] * 2, True)


def test_an_update_retries_a_failed_worker():
    pool = serving(1, max_failures=1)
    pool.end(0, 1)
    pool.update("v2")
    assert (pool.converge().versions(), pool.is_ready()) == (["v2"], True)


def test_settings_that_a_container_need_not_know_restart_nothing():
    pool = serving(2)
    pool.update(max_memory=1024)
    assert (pool.status().cap_mb, pool.status().version, pool.releases, len(pool.requests)) == (1024, 1, [], 2)
    assert pool.update(max_memory=1024).repeated


def test_a_running_profile_cannot_become_per_node():
    with pytest.raises(Refused, match="per_node: cannot change"):
        serving(1).update(per_node=True)


def test_a_restart_with_an_edited_pool_file_starts_a_rollout():
    pool = serving(2, health="running")
    pool.restart(command=["v2"])
    assert roll(pool) == (2, 4)
    assert pool.versions() == ["v2"] * 2


def test_an_unedited_pool_file_does_not_undo_an_update():
    pool = serving(2, health="running")
    pool.update("v2")
    pool.converge().restart()
    assert (pool.converge().versions(), len(pool.requests)) == (["v2"] * 2, 4)


@crashes
@pytest.mark.parametrize("on_update_failure", ["pause", "rollback"])
def test_the_old_version_is_not_started_beside_its_own_stopping_container(on_update_failure, crashing):
    pool = serving(1, on_update_failure=on_update_failure, crashing=crashing)
    pool.update("v2")
    pool.serve(*pool.pending())
    pool.finish(*pool.kept("v2"), status=1)
    assert (pool.versions(), pool.kept()) == (["v1"], [])
    assert [(each.launch.command, each.attempt) for each in pool.converge().kept()] == [(("v1",), 3)]


def test_an_outgoing_container_that_runs_out_of_memory_enlarges_its_worker():
    pool = serving(1)
    pool.update("v2")
    pool.finish(*pool.kept("v1"), status=137)
    pool.update("v3")
    assert [each.memory_mb for each in pool.converge().kept()] == [512]


def test_a_worker_that_ran_out_of_memory_at_the_cap_is_not_shrunk_by_an_update():
    pool = serving(1, memory=512, max_memory=512)
    pool.finish(*pool.kept(), status=137)
    pool.update("v2", memory=256)
    assert [each.memory_mb for each in pool.converge().kept()] == [512]


def test_a_kept_container_whose_time_ran_out_while_it_was_outgoing_is_dealt_with_in_the_same_step():
    pool = serving(1, unhealthy_timeout=5)
    old = pool.kept()[0]
    pool.update("v2")
    pool.finish(*pool.kept("v2"), status=1)
    pool.execute(Rerun("etl"))
    pool.core.execute(WorkerHeartbeat(old.worker, False, attempt=old.attempt), pool.now)
    pool.now += 6
    pool.finish(*pool.kept("v2"), status=1)
    assert (pool.stopping(), pool.effects.next_deadline) == ([old], None)


def test_a_rollback_goes_on_when_failed_workers_leave_too_few_healthy_to_stop_one():
    pool = running(3, min_healthy=0.6, max_surge=0, max_failures=1, on_update_failure="rollback")
    pool.execute(UpdateProfiles(resolve({"etl": Profile(**{**pool.settings, "command": ["new"]})})))
    updated = pool.released[0]
    pool.end(updated)
    pool.start(updated)
    broken = pool.released[1]
    pool.end(broken)
    pool.run(broken, 1)
    pool.run(broken, 1)
    assert (pool.status().rollout, pool.worker(broken).state) == ("rolling_back", "failed")
    assert pool.request(updated).launch.command == ("work",)


def test_a_request_that_was_held_back_is_not_made_beyond_a_surge_that_has_shrunk():
    pool = serving(3, nodes=[Node("a", 768)])
    pool.core.request_limit.most = 2
    pool.update("v2")
    assert pool.versions() == ["v1"] * 3 + ["v2"] * 2
    pool.update("v3", max_surge=0)
    assert pool.versions() == ["v1"] * 3 + ["v2"] * 2
    pool.finish(pool.stopping()[0])
    assert pool.versions() == ["v1"] * 3 + ["v2"]
    assert roll(pool) == (3, 4)
    assert pool.versions() == ["v3"] * 3

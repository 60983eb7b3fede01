"""Gangs: reserving, swapping, timing out and taking turns."""

import pytest

from autoscaler.core.commands import Remove, Rerun
from autoscaler.model.errors import InvalidInput, Reason, Refused, WorkerFailed
from autoscaler.model.protocol import ContainerExit, ContainerState, ContainerStatus, ExitStatus, Node
from tests.core.stage import FIXED, Stage

crashes = pytest.mark.parametrize("crashing", [False, True], ids=["steady", "restart_at_every_step"])
ROOM_FOR_FOUR = (Node("a", 700), Node("b", 700))


def gang(workers: int = 3, **settings) -> Stage:
    return Stage(**{"workers": workers, "gang": "hard", **settings})


def commands(pool: Stage) -> list:
    return [each for each in pool.requests if not each.placeholder]


@crashes
def test_no_command_starts_until_all_room_is_held_and_then_each_placeholder_is_swapped(crashing):
    pool = gang(crashing=crashing)
    placeholders = pool.pending()
    pool.grant(*placeholders[:2])
    assert (commands(pool), pool.states, pool.status().gang) == ([], {"pending": 1, "reserved": 2}, "reserving")
    pool.grant(placeholders[2])
    assert [(each.replaces, each.attempt) for each in commands(pool)] == [(each.id, 1) for each in placeholders]
    assert pool.converge().existing() == commands(pool)
    assert (len(pool.requests), pool.releases, pool.status().gang, pool.is_ready()) == (6, [], "formed", True)


@pytest.mark.parametrize("kind", ["hard", "soft"])
def test_a_gang_that_needs_four_where_others_leave_room_for_three_holds_no_placeholder_after_the_timeout(kind):
    pool = gang(4, gang=kind, manager=FIXED, nodes=ROOM_FOR_FOUR)
    pool.grant(*pool.pending()[:3])
    pool.advance(900)
    assert pool.releases == ([4, 1, 2, 3] if kind == "hard" else [4])
    assert [each.placeholder for each in pool.converge().existing()] == ([] if kind == "hard" else [False] * 4)


@crashes
@pytest.mark.parametrize("granted", [0, 2])
def test_a_hard_gang_releases_everything_and_fails_15_minutes_after_its_request(granted, crashing):
    pool = gang(crashing=crashing)
    pool.advance(600)
    pool.grant(*pool.pending()[:granted])
    pool.restart()
    pool.advance(299)
    assert pool.releases == []
    pool.advance(1)
    assert (pool.converge().existing(), commands(pool), pool.states) == ([], [], {"failed": 3})
    with pytest.raises(
        WorkerFailed, match=f"^3 workers have failed; the gang .* only {granted} of 3 workers within gang_timeout"
    ):
        pool.is_ready()


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("retry", [lambda pool: pool.execute(Rerun("etl")), lambda pool: pool.scale(3)])
def test_a_hard_gang_that_timed_out_is_retried_by_a_rerun_or_a_scale(retry, released):
    pool = gang()
    pool.advance(900)
    if released:
        pool.converge()
    retry(pool)
    pool.advance(899)
    assert pool.converge().is_ready()
    assert all(each.replaces for each in commands(pool))


@crashes
@pytest.mark.parametrize("granted", [0, 2])
def test_a_soft_gang_carries_on_as_an_ordinary_profile(granted, crashing):
    pool = gang(gang="soft", gang_timeout=60, crashing=crashing)
    pool.grant(*pool.pending()[:granted])
    pool.advance(60)
    assert (pool.converge().is_ready(), pool.status().gang) == (True, "timed_out")
    assert pool.existing() == commands(pool)
    assert sum(bool(each.replaces) for each in commands(pool)) == granted


def test_the_wait_for_the_gang_is_not_part_of_start_timeout():
    pool = gang(start_timeout=10)
    pool.grant(pool.pending()[0])
    pool.advance(800)
    assert (pool.converge().is_ready(), pool.releases) == (True, [])


def test_a_gang_that_exceeds_a_fixed_total_is_refused_at_once():
    with pytest.raises(InvalidInput, match="room for 4"):
        gang(5, manager=FIXED, nodes=ROOM_FOR_FOUR)
    pool = gang(0, manager=FIXED, nodes=ROOM_FOR_FOUR)
    with pytest.raises(Refused, match="room for 4") as raised:
        pool.scale(5)
    assert (raised.value.reason, pool.requests) == (Reason.GANG_TOO_LARGE, [])
    pool.scale(4)
    assert len(pool.pending()) == 4


@pytest.mark.parametrize("nodes", [ROOM_FOR_FOUR, ()])
def test_a_gang_waits_where_the_cluster_may_grow(nodes):
    assert gang(5, nodes=nodes).states == {"pending": 5}


@crashes
@pytest.mark.parametrize(
    "end_turn",
    [
        lambda pool: pool.grant(*pool.pending()),
        lambda pool: pool.advance(898),
        lambda pool: pool.scale(0),
        lambda pool: pool.execute(Remove("etl")),
    ],
    ids=["formed", "timed_out", "scaled_away", "removed"],
)
def test_gangs_reserve_in_turn(end_turn, crashing):
    pool = gang(crashing=crashing)
    for name in ("second", "third"):
        pool.advance(1)
        pool.update(profile=name)
    assert {each.launch.profile for each in pool.requests} == {"etl"}
    assert "turn" in pool.status("second").waiting_for
    end_turn(pool)
    assert [pool.status(name).gang for name in ("second", "third")] == ["reserving", "queued"]


@crashes
def test_a_lost_member_is_replaced_singly_and_later_scale_ups_are_ordinary(crashing):
    pool = gang(crashing=crashing).converge()
    pool.finish(pool.kept()[1], status=ExitStatus.ABORTED)
    pool.scale(5)
    assert [(each.index, each.placeholder) for each in pool.requests[6:]] == [(1, False), (3, False), (4, False)]
    assert pool.releases == []


def test_a_gang_with_nothing_left_running_forms_again():
    pool = gang().converge()
    pool.live.clear()
    pool.restart()
    assert [each.placeholder for each in pool.pending()] == [True] * 3


def test_a_placeholder_whose_end_is_reported_twice_is_replaced_once():
    pool = gang()
    first = pool.pending()[0]
    pool.grant(first)
    pool.finish(first, status=ExitStatus.PREEMPTED)
    pool.observe(ContainerStatus(first.id, ContainerState.ENDED, "a", exit=ContainerExit(ExitStatus.ABORTED)))
    assert (len(pool.requests), pool.states, pool.worker(0).failures) == (4, {"pending": 3}, 0)


def test_a_swapped_placeholder_whose_end_is_reported_twice_leaves_its_worker_alone():
    pool = gang().converge()
    pool.observe(ContainerStatus(1, ContainerState.ENDED, "a", exit=ContainerExit(ExitStatus.ABORTED)))
    assert (len(pool.requests), pool.releases, pool.is_ready()) == (6, [], True)


def test_a_placeholder_on_a_drained_node_is_reserved_again_before_anything_starts():
    pool = gang(2)
    pool.grant(pool.pending()[0])
    pool.set_node("a", state="draining")
    pool.grant(*pool.pending(), node="b")
    assert commands(pool) == []
    assert pool.converge("b").hosts() == ["b", "b"]


@crashes
@pytest.mark.parametrize("steps", range(7))
@pytest.mark.parametrize("set_point", [0, 2, 5])
def test_a_gang_can_be_scaled_at_any_step_and_leaks_no_placeholder(set_point, steps, crashing):
    pool = gang(crashing=crashing)
    for _ in range(steps):
        pool.step()
    pool.scale(set_point)
    assert [each.placeholder for each in pool.converge().existing()] == [False] * set_point
    assert pool.is_ready()


@crashes
@pytest.mark.parametrize("steps", range(7))
def test_a_gang_can_be_updated_at_any_step(steps, crashing):
    pool = gang(crashing=crashing)
    for _ in range(steps):
        pool.step()
    pool.update("v2", memory=128)
    assert [(each.placeholder, each.memory_mb) for each in pool.converge().existing()] == [(False, 128)] * 3
    assert pool.is_ready()


def test_a_rollout_ends_when_its_gang_times_out_in_the_queue():
    pool = gang()
    pool.update(profile="second", gang_timeout=5)
    pool.update("v2", profile="second", gang_timeout=5)
    assert pool.core.ledger.profile("second").rollout == "rolling"
    pool.advance(5)
    assert (pool.status("second").gang, pool.core.ledger.profile("second").rollout) == ("failed", "")


@crashes
def test_a_shard_whose_index_is_freed_after_its_gang_has_failed_fails_too(crashing):
    pool = gang(2, indexed=True, gang_timeout=5, crashing=crashing).converge()
    pool.scale(0)
    pool.scale(2)
    pool.finish(pool.stopping()[0])
    pool.advance(5)
    assert (pool.converge().existing(), pool.states) == ([], {"failed": 2})
    pool.execute(Rerun("etl"))
    assert pool.converge().is_ready()


def test_a_new_worker_whose_gang_timed_out_does_not_inherit_the_size_of_an_earlier_one():
    pool = gang(1, gang_timeout=5).converge()
    pool.finish(*pool.kept(), status=137)
    pool.scale(0)
    pool.converge().scale(1)
    pool.advance(5)
    pool.converge().execute(Rerun("etl"))
    pool.converge()
    assert [each.memory_mb for each in commands(pool)] == [256, 512, 256]

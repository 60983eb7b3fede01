"""`parallelism` limits how many workers have a container at once."""

import pytest

from autoscaler.config.inheritance import resolve
from autoscaler.config.profile import Profile
from autoscaler.core.commands import UpdateProfiles
from autoscaler.model.errors import InvalidInput
from autoscaler.model.protocol import ExitStatus
from tests.core.harness import Harness


def started(pool):
    return [request.index for request in pool.requests]


def update(pool, **changes):
    pool.execute(UpdateProfiles(resolve({"etl": Profile(**pool.settings | changes)})))


def test_workers_take_turns_lowest_index_first_until_all_are_done():
    pool = Harness(workers=5, indexed=True, parallelism=2)
    assert pool.states == {"pending": 2, "queued": 3}
    assert pool.worker(4).waiting_for == "its turn, since parallelism is 2"
    for index in (1, 0, 3, 2, 4):
        pool.run(index, 0)
    assert started(pool) == [0, 1, 2, 3, 4]
    assert {request.launch.worker_count for request in pool.requests} == {5}
    assert pool.states == {"done": 5}


def test_a_worker_that_runs_out_of_memory_keeps_its_place_and_grows():
    pool = Harness(workers=3, parallelism=1)
    pool.run(0, ExitStatus.EXCEEDED_PHYSICAL_MEMORY)
    pool.restart()
    assert (started(pool), pool.sizes) == ([0, 0], [256, 512])


def test_a_replacement_that_waits_for_its_turn_does_not_protect_the_unhealthy_worker_that_has_it():
    pool = Harness(workers=2, parallelism=1, health="report", unhealthy_timeout=30)

    def turn_unhealthy(index):
        pool.start(index)
        pool.report(index, healthy=True)
        pool.report(index, healthy=False)
        pool.advance(30)
        pool.end(index)

    turn_unhealthy(0)
    turn_unhealthy(0)  # It backs off, and so loses its turn.
    turn_unhealthy(1)
    assert (started(pool), pool.released) == ([0, 0, 1, 0], [0, 0, 1])


def test_a_worker_that_backs_off_gives_up_its_turn():
    pool = Harness(workers=3, parallelism=1)
    pool.run(0, 1)
    pool.run(0, 1)
    pool.advance(60)
    assert started(pool) == [0, 0, 1]
    pool.run(1, 0)
    assert started(pool) == [0, 0, 1, 0]


def test_a_dismissed_worker_counts_until_its_container_has_ended():
    pool = Harness(workers=1, parallelism=1)
    pool.start(0)
    pool.scale(0)
    pool.scale(1)
    assert started(pool) == [0]
    pool.end(0)
    assert len(started(pool)) == 2


def test_changing_it_restarts_nothing():
    pool = Harness(workers=4, parallelism=2)
    pool.start(0, 1)
    update(pool, parallelism=1)
    pool.end(0, 0)
    assert (started(pool), pool.releases) == ([0, 1], [])
    update(pool, parallelism=3)
    assert started(pool) == [0, 1, 2, 3]


def test_queued_workers_do_not_hold_up_a_rollout():
    pool = Harness(workers=4, parallelism=1)
    pool.start(0)
    old = pool.request(0).id
    update(pool, command=["newer"])
    pool.start(0)
    assert (started(pool), pool.releases) == ([0, 0], [old])


@pytest.mark.parametrize("keys", [{"gang": "hard"}, {"per_node": True}])
def test_workers_that_run_together_cannot_take_turns(keys):
    with pytest.raises(InvalidInput, match="parallelism: cannot be combined"):
        resolve({"etl": Profile(["work"], parallelism=2, **keys)})

"""`memory_growth = "in-place"`: the manager grows a container, and the core records it."""

import pytest

from autoscaler.model.protocol import Capability, ContainerState, ContainerStatus, ExitStatus, ManagerInfo
from tests.core.harness import Harness

GROWS = ManagerInfo("test", capabilities=frozenset({Capability.GROWTH}))


def pool_of_one(*, seen=True, **settings):
    pool = Harness(manager=GROWS, workers=1, memory_growth="in-place", **settings)
    pool.live[1] = ContainerStatus(1, ContainerState.RUNNING, "a", 256)
    if seen:
        pool.observe(pool.live[1])
    return pool


def grow(pool, *sizes_mb):
    for size_mb in sizes_mb:
        pool.live[1] = pool.live[1].grown_to(size_mb)
    return pool.live[1]


def story(pool):
    return [(each.kind, each.memory_mb) for each in pool.events if each.attempt == 1]


@pytest.mark.parametrize(
    ("manager", "growth", "sent"),
    [(GROWS, "in-place", (3000, 1.5)), (GROWS, "restart", (0, 0)), (ManagerInfo("test"), "in-place", (0, 0))],
)
def test_a_request_may_grow_only_if_the_profile_and_the_manager_allow(manager, growth, sent):
    launch = (
        Harness(manager=manager, workers=1, memory_growth=growth, max_memory=3000, memory_factor=1.5).request(0).launch
    )
    assert (launch.growth_cap_mb, launch.growth_factor) == sent


def test_each_growth_is_one_event_however_it_is_reported():
    pool = pool_of_one()
    stale = grow(pool, 512)
    pool.observe(stale)
    pool.observe(grow(pool, 1024, 2048), stale)
    pool.restart()
    assert pool.worker(0).memory_mb == 2048
    grow(pool, 4096)
    pool.restart()
    assert story(pool) == [("started", 256), *(("grown", size_mb) for size_mb in (512, 1024, 2048, 4096))]
    assert pool.events[-1].message == "etl-0 grew from 2GiB to 4GiB"


def test_a_growth_may_be_first_seen_with_the_exit():
    pool = pool_of_one(seen=False)
    grow(pool, 1024)
    pool.end(0, 0, peak_mb=900)
    assert story(pool) == [("started", 256), ("grown", 1024), ("exited", 1024)]


@pytest.mark.parametrize(
    ("status", "next_mb"),
    [(ExitStatus.PREEMPTED, 700), (ExitStatus.ABORTED, 700), (1, 700), (ExitStatus.EXCEEDED_PHYSICAL_MEMORY, 1400)],
)
def test_a_replacement_starts_from_the_grown_size(status, next_mb):
    pool = pool_of_one()
    grow(pool, 700)
    pool.end(0, status)
    assert pool.sizes == [256, next_mb]


def test_a_new_version_starts_at_the_grown_size_while_the_old_one_runs():
    pool = pool_of_one()
    pool.observe(grow(pool, 700))
    pool.restart(command=["other"])
    assert (pool.sizes, pool.releases) == ([256, 700], [])


def test_an_oom_after_growing_to_the_cap_is_a_failure():
    pool = pool_of_one(max_memory=1000)
    grow(pool, 1000)
    pool.end(0, ExitStatus.EXCEEDED_PHYSICAL_MEMORY)
    assert pool.worker(0).failures == 1


def test_a_grown_run_is_learnt_from():
    pool = pool_of_one(learn_memory=True)
    grow(pool, 1024)
    pool.end(0, 0, peak_mb=800)
    pool.scale(2)
    assert 800 < pool.request(1).memory_mb <= 1024

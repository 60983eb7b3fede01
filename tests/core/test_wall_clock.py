"""Timestamps follow a step of the wall clock, and deadlines do not."""

import pytest

from autoscaler.config.directive import Directive
from autoscaler.core.commands import ReportProgress
from autoscaler.model.errors import Refused
from tests.core.harness import Harness

HOUR = 3600


def step(pool, offset):
    earlier, pool.core.wall_offset = pool.core.wall_offset, offset
    pool.core.wall_clock_stepped(earlier, pool.now)
    pool.settle()


@pytest.mark.parametrize("offset", [2 * HOUR, -2 * HOUR])
def test_a_ttl_keeps_its_length_and_is_shown_by_the_new_clock(offset):
    pool = Harness()
    pool.apply(Directive("etl", 1, ttl=60))
    step(pool, offset)

    assert (pool.events[-1].kind, pool.events[-1].time) == ("notice", pool.now + offset)
    assert pool.status().expires_at == pool.now + offset + 60
    pool.advance(59)
    assert pool.status().set_point == 1
    pool.advance(1)
    assert pool.status().set_point == 0


def test_a_directive_stamped_by_a_wrong_clock_does_not_outrank_those_after_the_correction():
    pool = Harness()
    step(pool, 2 * HOUR)
    assert pool.scale(1).timestamp == (pool.now + 2 * HOUR) * 1000
    pool.advance(5)
    step(pool, 0)
    pool.restart()

    pool.apply(Directive("etl", 2, timestamp=int(pool.now - 1) * 1000))
    assert pool.scale(3).timestamp == pool.now * 1000


@pytest.mark.parametrize("given", [True, False])
def test_a_step_back_lets_no_stale_directive_in(given):
    pool = Harness()
    step(pool, HOUR if given else 0)
    stamp = pool.apply(Directive("etl", 1, timestamp=int(pool.now + HOUR) * 1000 if given else None))[0].timestamp
    pool.scale(2)
    step(pool, -2 * HOUR)

    with pytest.raises(Refused, match="older than"):
        pool.apply(Directive("etl", 3, timestamp=stamp - 1))


def test_a_progress_deadline_is_a_time_on_the_wall_clock():
    pool = Harness(max_workers=4)
    step(pool, 2 * HOUR)
    pool.execute(ReportProgress("etl", 10, pool.now + 3 * HOUR))

    assert "with 1h to go" in pool.status().policy

"""What a restart of the controller must leave as it was."""

import pytest

from autoscaler.core.commands import Remove
from autoscaler.model.protocol import ContainerState, ContainerStatus
from tests.core.harness import Harness, running


def restart_after_an_outage(pool: Harness) -> None:
    pool.now += 100
    pool.restart()


def test_a_worker_that_could_not_report_during_an_outage_is_kept():
    pool = running(1, health="report", start_timeout=60)
    restart_after_an_outage(pool)
    pool.advance(59)
    pool.report(0, healthy=True)
    assert (pool.released, pool.states) == ([], {"running": 1})


def test_a_worker_that_started_during_an_outage_gets_its_ready_after():
    pool = Harness(workers=1, ready_after=5, start_timeout=60)
    pool.start(0, state=ContainerState.STARTING)
    pool.now += 100
    pool.restart(sync=False)
    pool.live[1] = ContainerStatus(1, ContainerState.RUNNING, "a")
    pool.snapshot()
    pool.advance(5)
    assert (pool.released, pool.states) == ([], {"running": 1})


def test_a_hung_worker_still_times_out_after_an_outage_however_many_snapshots_come():
    pool = running(1, health="report", start_timeout=60)
    restart_after_an_outage(pool)
    pool.advance(59)
    pool.snapshot()
    pool.advance(1)
    assert pool.released == [0]


@pytest.mark.parametrize("overlay", ["memory=1g", "memory=1g,indexed=true"])
def test_a_profile_defined_again_after_its_removal_outranks_the_pool_file(overlay):
    pool = Harness()
    pool.apply(f"10.big=0,etl+({overlay})")
    pool.execute(Remove("etl"))
    pool.apply("11.etl=2,big+(cores=2)")
    pool.restart()
    assert (pool.status().set_point, pool.status().memory_mb) == (2, 1024)

"""Health: its sources, what a restart does to it, and the replacement of unhealthy workers."""

import pytest

from autoscaler.core.commands import WorkerHeartbeat
from autoscaler.core.state.effects import Probe
from tests.core.stage import Stage, serving


def test_merely_running_is_healthy():
    pool = Stage(workers=1)
    assert pool.worker(0).health == "unknown"
    pool.start(0)
    assert (pool.worker(0).health, pool.is_ready()) == ("healthy", True)


def test_with_ready_after_a_worker_is_healthy_once_it_has_run_that_long():
    pool = Stage(workers=1, ready_after=5)
    pool.start(0)
    pool.advance(4)
    assert (pool.worker(0).health, pool.is_ready()) == ("unknown", False)
    pool.advance(1)
    assert (pool.worker(0).health, pool.is_ready()) == ("healthy", True)


@pytest.mark.parametrize("source", ["report", "tcp", "http"])
def test_a_probed_or_reporting_worker_is_unknown_then_what_was_last_seen(source):
    pool = Stage(workers=1, health=source)
    pool.grant(*pool.pending())
    seen = [(pool.worker(0).health, pool.status().ready)]
    for healthy in (True, False, True):
        pool.report(0, healthy=healthy)
        seen.append((pool.worker(0).health, pool.status().ready))
    assert seen == [("unknown", 0), ("healthy", 1), ("unhealthy", 0), ("healthy", 1)]


@pytest.mark.parametrize(("source", "path"), [("tcp", ""), ("http", "/up")])
def test_a_probe_goes_to_the_managers_address_across_restarts_until_the_container_ends(source, path):
    pool = Stage(workers=1, health=source, health_path="/up", health_interval=3)
    pool.grant(*pool.pending())
    expected = {1: Probe("etl-0", 1, "a:1", path, 3)}
    assert pool.effects.probes == expected
    pool.restart(sync=False)
    assert pool.effects.probes == expected
    pool.snapshot()
    pool.end(0, 0)
    assert pool.effects.probes == {1: None}


def test_a_late_report_about_an_earlier_attempt_is_ignored():
    pool = serving(1)
    pool.end(0, 1)
    pool.converge().execute(WorkerHeartbeat("etl-0", healthy=False, attempt=1))
    assert pool.worker(0).health == "healthy"


@pytest.mark.parametrize("was_healthy", [True, False])
def test_after_a_restart_health_is_unknown_which_is_not_ready_and_kills_nothing(was_healthy):
    pool = serving(1)
    pool.report(0, healthy=was_healthy)
    pool.restart()
    pool.advance(86_400)
    assert (pool.worker(0).health, pool.status().ready, pool.releases) == ("unknown", 0, [])
    assert "a report that it is healthy" in pool.status().waiting_for
    pool.report(0, healthy=True)
    assert pool.is_ready()


def test_a_worker_that_stays_unhealthy_is_replaced_as_one_failure():
    pool = serving(2, unhealthy_timeout=30)
    pool.report(1, healthy=False)
    pool.advance(29)
    pool.report(1, healthy=False)
    assert pool.released == []
    pool.advance(1)
    assert pool.released == [1]
    assert pool.converge().is_ready()
    assert (pool.worker(1).attempt, pool.worker(1).failures) == (2, 1)


def test_a_worker_that_recovers_in_time_is_kept():
    pool = serving(1)
    for healthy in (False, True, False):
        pool.report(0, healthy=healthy)
        pool.advance(59)
    assert pool.releases == []


@pytest.mark.parametrize("crashing", [False, True])
@pytest.mark.parametrize(("workers", "at_a_time"), [(2, 1), (9, 1), (10, 2)])
def test_a_pool_that_turns_unhealthy_all_at_once_is_not_killed_all_at_once(workers, at_a_time, crashing):
    pool = serving(workers, crashing=crashing)
    pool.tell(*pool.kept(), healthy=False)
    pool.advance(60)
    pool.finish(*pool.stopping())
    replacements = pool.pending()
    pool.grant(*replacements)
    pool.advance(300)
    assert len(pool.released) == at_a_time
    pool.tell(*replacements, healthy=True)
    pool.advance(60)
    assert len(pool.released) == 2 * at_a_time


def test_an_unhealthy_per_node_worker_is_kept_until_its_paused_node_can_take_another():
    pool = serving(1, per_node=True)
    pool.set_node("a", state="paused")
    pool.tell(pool.kept()[0], healthy=False)
    pool.advance(600)
    assert pool.releases == []
    pool.set_node("a", state="active")
    assert [each.node for each in pool.stopping()] == ["a"]

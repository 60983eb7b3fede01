"""What the status says is wrong with a pool's workers."""

import pytest

from autoscaler.core import problems, views
from tests.core.harness import Harness, running


def status_of(pool):
    return views.pool_status(pool.core, "pool", pool.now, workers=True)


def problem(pool):
    return "; ".join(problems.worker_problems(pool.core, status_of(pool), pool.now, "192.0.2.1:7000"))


def test_a_start_is_a_problem_only_once_it_takes_unusually_long():
    pool = Harness(workers=2, ready_after=10)
    pool.advance(14)
    assert problem(pool) == ""
    pool.advance(1)
    assert problem(pool) == "etl: no worker is ready (waiting: etl-0 and 1 more: a container from the manager)"
    pool.start(0)
    pool.advance(10)
    assert problem(pool) == ""


def test_workers_that_never_report_are_a_problem_that_names_the_address():
    pool = running(1, health="report")
    pool.advance(problems.USUAL_START_SECONDS)
    assert problem(pool).endswith("a report that it is healthy); no report has arrived at 192.0.2.1:7000")
    pool.report(0, healthy=True)
    assert problem(pool) == ""
    pool.report(0, healthy=False)
    assert problem(pool) == "etl: no worker is ready (waiting: etl-0: a report that it is healthy)"
    pool.restart()
    assert "no report has arrived" in problem(pool)


@pytest.mark.parametrize(("start_timeout", "patience"), [(600, 60), (20, 10)])
def test_a_ready_worker_does_not_hide_that_another_is_never_heard_from(start_timeout, patience):
    pool = running(3, health="report", start_timeout=start_timeout)
    pool.report(0, healthy=True)
    pool.report(1, busy=True)
    pool.advance(patience - 1)
    assert problem(pool) == ""
    pool.advance(1)
    assert problem(pool) == "etl: no report has arrived at 192.0.2.1:7000 from etl-2"

    pool.advance(start_timeout - patience)
    pool.end(2)
    pool.advance(pool.delay(2))
    pool.start(2)
    pool.advance(problems.USUAL_START_SECONDS)
    assert problem(pool).endswith("from etl-2"), "its last attempt failed too"
    pool.report(2, healthy=True)
    assert problem(pool) == ""


def test_an_adopted_worker_that_is_not_heard_from_is_a_problem_beside_one_that_is():
    pool = running(2, health="report")
    pool.report(0, healthy=True)
    pool.report(1, healthy=True, busy=True)
    pool.restart()
    pool.report(0, healthy=True)

    assert problem(pool) == "etl: no report has arrived at 192.0.2.1:7000 from etl-1"


def test_a_worker_that_reports_only_its_activity_has_reached_the_address():
    pool = running(1, health="report")
    pool.report(0, busy=False)
    pool.advance(problems.USUAL_START_SECONDS)

    assert problem(pool) == "etl: no worker is ready (waiting: etl-0: a report that it is healthy)"


def test_a_done_worker_does_not_hide_that_the_others_crash_or_have_failed():
    pool = running(2, max_failures=2)
    pool.end(0, 0)
    pool.end(1, 1)
    assert "no worker is ready" in problem(pool)
    pool.run(1, 1)
    assert problem(pool).startswith("etl: 1 of 2 workers failed for good; etl-1 ")


def test_a_pool_that_is_done_or_empty_has_no_problem():
    pool = running(1)
    pool.end(0, 0)
    pool.advance(60)
    assert problem(pool) == ""
    pool.scale(0)
    assert problem(pool) == ""


def test_without_news_from_the_manager_only_done_workers_count_as_ready():
    pool = running(3)
    pool.end(0, 0)
    profile = problems.unconfirmed(status_of(pool)).profiles["etl"]

    assert (profile.ready, profile.states) == (1, {"done": 1, "unknown": 2})
    assert [(each.state, each.health) for each in profile.workers[1:]] == [("unknown", "unknown")] * 2

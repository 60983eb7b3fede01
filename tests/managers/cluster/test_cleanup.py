"""Liveness leases, and the removal of abandoned applications."""

import asyncio

import pytest

from autoscaler.conformance.application import refused
from autoscaler.conformance.subject import POOL_NAME
from autoscaler.managers.cluster import leases
from autoscaler.managers.cluster.driver import ClusterBusy, RetryLater
from autoscaler.managers.cluster.handles import LivenessLease
from autoscaler.model.errors import Reason
from autoscaler.model.protocol import ExitStatus
from tests.support.waiting import wait_until

EXPIRED = LivenessLease(1.0, 60.0)


@pytest.fixture(autouse=True)
def quick_renewals(monkeypatch):
    monkeypatch.setattr(leases, "LONGEST_PERIOD", 0.01)


def abandon(bench, key, pool="nightly", lease=EXPIRED):
    bench.do(bench.cluster.applications.setdefault, key, {})
    bench.do(bench.cluster.marks.update, {key: (pool, lease)})


@pytest.mark.parametrize("error", [ClusterBusy("down"), RuntimeError("a bug"), asyncio.CancelledError()], ids=repr)
def test_a_manager_renews_its_lease_through_failures_until_the_application_ends(bench, app, error):
    bench.inject("renew", error)
    bench.wait_for_hits("renew", 2)
    stale = bench.cluster.marks[app.id]
    bench.clear_fault("renew")
    wait_until(lambda: bench.cluster.marks[app.id] != stale)
    app.finish()
    assert not bench.cluster.marks
    assert max(bench.cluster.times_of("renew")) < min(bench.cluster.times_of("finish"))


def test_an_application_is_kept_for_its_whole_lease(bench, app):
    app.register(lease=3600)
    app.start()
    wait_until(lambda: bench.cluster.marks[app.id][1].lease == 3600)
    bench.stop()
    assert (bench.clean_up(), len(bench.containers())) == ({app.id: "kept"}, 1)


def test_a_dry_run_and_another_pools_cleanup_remove_nothing(bench):
    abandon(bench, "a")
    abandon(bench, "b", pool="other")
    assert bench.clean_up(dry_run=True) == {"a": "abandoned", "b": "abandoned"}
    assert bench.clean_up("nightly") == {"a": "removed"}
    assert bench.cluster.marks.keys() == bench.cluster.applications.keys() == {"b"}


def test_a_manager_whose_clock_is_far_behind_is_seen_to_be_alive(bench):
    abandon(bench, "a")

    def renew(seconds):
        bench.cluster.marks["a"] = ("nightly", EXPIRED._replace(renewed_at=2.0))

    assert bench.clean_up(watching=renew) == {"a": "kept"}
    assert not bench.cluster.times_of("remove_application")


def test_an_application_that_cannot_be_removed_does_not_block_the_others(bench):
    abandon(bench, "a")
    abandon(bench, "b")
    bench.inject("remove_application", RetryLater("forbidden"), times=1)
    assert bench.clean_up() == {"a": "failed", "b": "removed"}


def test_an_unreachable_cluster_is_one_error(bench):
    bench.inject("applications", ClusterBusy("connection refused"))
    with refused(Reason.UNAVAILABLE, "connection refused"):
        bench.clean_up()


def test_a_manager_that_was_cut_off_ends_the_removed_application(bench, app):
    container = app.start()
    bench.cluster.reporting = False
    bench.inject("renew")
    bench.wait_for_hits("renew")
    abandon(bench, app.id, POOL_NAME)
    assert bench.clean_up() == {app.id: "removed"}
    bench.clear_fault("renew")
    assert app.exit_of(container).status == ExitStatus.APPLICATION_ENDED
    wait_until(lambda: app.id in bench.cluster.outcomes)
    assert not bench.cluster.marks


def test_a_pool_that_comes_back_after_its_removal_starts_afresh(bench, app, restart):
    app.start()
    bench.stop()
    abandon(bench, app.id, POOL_NAME)
    assert bench.clean_up() == {app.id: "removed"}
    restart(epoch=2, revive=True)
    container = app.start()
    assert [each.request.id for each in bench.containers()] == [container]
    assert bench.cluster.marks.keys() == {app.id}

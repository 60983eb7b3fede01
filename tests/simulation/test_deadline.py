"""The deadline policy: the core, on the virtual clock, with modelled workers and tasks."""

import math
from random import Random

import pytest

from autoscaler.core.commands import ReportProgress, WorkerHeartbeat
from autoscaler.managers.simulated.clock import VirtualClock
from autoscaler.model.errors import Refused
from tests.core.harness import START, Harness, running

HOUR = 3600


class Job:
    """Workers take `startup` seconds to come, then one task after another. A stopped worker's task runs again."""

    def __init__(self, durations, workers, *, startup, report_every, slowdown=1):
        self.pool = Harness(workers=workers, max_workers=200, demand_timeout=600)
        self.clock = VirtualClock(START)
        self.waiting, self.remaining = list(durations), len(durations)
        self.startup, self.report_every, self.slowdown = startup, report_every, slowdown
        self.seen = self.released = 0
        self.holding = {}
        self.took = self.worker_seconds = self.most = 0

    def run(self):
        self.report()
        self.clock.run_for(2 * HOUR)
        return self.took

    def report(self):
        if self.remaining:
            self.pool.now = self.clock.now
            self.pool.execute(ReportProgress("etl", self.remaining, START + HOUR))
            self.worker_seconds += len(self.pool.live) * self.report_every
            self.most = max(self.most, len(self.pool.live))
            self.obey()
            self.clock.call_later(self.report_every, self.report)

    def obey(self):
        pool = self.pool
        for request in pool.requests[self.seen :]:
            self.clock.call_later(self.startup, lambda request=request: self.start(request))
        self.seen = len(pool.requests)
        for container_id in pool.releases[self.released :]:
            if container_id in self.holding:
                self.waiting.append(self.holding.pop(container_id))
            pool.end(pool.core.ledger.owners[container_id].index)
        self.released = len(pool.releases)

    def start(self, request):
        if request.id in self.pool.live:
            self.pool.now = self.clock.now
            self.pool.start(request.index)
            self.pool.execute(WorkerHeartbeat(request.worker, busy=True))
            self.take(request)

    def take(self, request):
        leaving = not self.pool.core.ledger.owners[request.id].hired
        if leaving or not self.waiting:
            self.pool.now = self.clock.now
            self.pool.execute(WorkerHeartbeat(request.worker, busy=False))
            self.obey()
            return
        seconds = self.holding[request.id] = self.waiting.pop()
        seconds *= self.slowdown if self.clock.now > START + HOUR / 2 else 1
        self.clock.call_later(seconds, lambda: self.finish(request))

    def finish(self, request):
        if self.holding.pop(request.id, None):
            self.remaining -= 1
            self.took = math.inf if self.remaining else self.clock.now - START
            self.take(request)


def tasks(mean, spread, workers=16):
    random = Random(mean)
    return [mean * random.uniform(1 - spread, 1 + spread) for _ in range(workers * HOUR // mean)]


@pytest.mark.parametrize("guess", [8, 32], ids=["rate overrated 2x", "rate underrated 2x"])
@pytest.mark.parametrize(
    ("mean", "spread", "startup", "report_every"),
    [(5, 0.9, 5, 10), (30, 0.5, 60, 10), (60, 0, 30, 5), (20, 0.5, 30, 120)],
)
def test_the_deadline_is_met_within_five_percent(guess, mean, spread, startup, report_every):
    job = Job(tasks(mean, spread), guess, startup=startup, report_every=report_every)
    took = job.run()
    print(f"{took / HOUR:.3f} of the time, {job.worker_seconds / (16 * HOUR):.3f} of the work, at most {job.most}")
    assert 0.95 * HOUR <= took <= 1.05 * HOUR
    assert job.worker_seconds < 1.15 * 16 * HOUR


@pytest.mark.parametrize("slowdown", [0.5, 2])
def test_a_rate_that_changes_halfway_is_followed(slowdown):
    assert 0.95 * HOUR <= Job(tasks(20, 0.5), 16, startup=30, report_every=10, slowdown=slowdown).run() <= 1.05 * HOUR


def progress(pool, remaining, seconds=100):
    return pool.execute(ReportProgress("etl", remaining, START + seconds))[0].set_point


def test_one_worker_measures_the_rate_and_none_outlasts_the_work():
    pool = Harness(max_workers=50)
    assert progress(pool, 1000) == 1
    pool.start(0)
    pool.advance(10)
    assert progress(pool, 900) == math.ceil(900 / 10 / (90 - 2))
    assert progress(pool, 0) == 0
    pool.advance(1000)
    assert (pool.status().policy, pool.status().holding) == ("", False)


def test_past_the_deadline_it_uses_what_it_may_and_can():
    pool = Harness(max_workers=5)
    assert progress(pool, 3, seconds=-1) == 3
    assert progress(pool, 1000, seconds=-1) == 5


def test_it_holds_and_says_so_when_reports_stop_even_across_a_restart():
    pool = running(3, max_workers=5)
    progress(pool, 1000)
    pool.restart()
    pool.advance(60)
    assert (pool.status().set_point, pool.status().holding, pool.events[-1].kind) == (3, True, "holding")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "max_workers"),
        ({"max_workers": 5, "indexed": True}, "indexed"),
        ({"tasks_per_worker": 1}, "follows demand"),
    ],
)
def test_a_profile_that_cannot_be_paced_says_why(settings, cause):
    with pytest.raises(Refused, match=cause):
        progress(Harness(**settings), 10)

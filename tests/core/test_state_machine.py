"""The core against a model manager whose reports are duplicated, delayed, reordered and lost."""

import contextlib
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from autoscaler.config.directive import Directive
from autoscaler.core import views
from autoscaler.core.commands import Rerun
from autoscaler.core.policy import exits
from autoscaler.core.reconcile.lifecycle import Lifecycle
from autoscaler.model.errors import Refused
from autoscaler.model.protocol import ContainerExit, ContainerState, ContainerStatus, ExitStatus
from tests.core.harness import Harness

CAP_MB = 1500
OOM_STATUSES = (-104, 137)
PICK = st.integers(0, 30)
SETTINGS = settings(
    max_examples=100,
    stateful_step_count=50,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


class PoolMachine(RuleBasedStateMachine):
    """`pool.live` is the manager's truth. The core learns of it only through `in_flight` and snapshots."""

    pool = None

    @initialize(
        workers=st.integers(1, 4),
        indexed=st.booleans(),
        restart=st.sampled_from(["on-failure", "always"]),
        ready_after=st.sampled_from([0, 2]),
    )
    def begin(self, **profile):
        self.pool = Harness(max_memory=CAP_MB, max_failures=3, start_timeout=60, drain_timeout=30, **profile)
        self.set_point, self.indexed = profile["workers"], profile["indexed"]
        self.in_flight = []
        self.statuses = {}

    def alive(self):
        return [each for each in self.pool.live.values() if each.state is not ContainerState.ENDED]

    def kept(self):
        return [each for each in self.alive() if each.id not in self.pool.releases]

    def publish(self, report):
        self.pool.live[report.id] = report
        self.in_flight.append(report)

    def finish(self, report, status):
        self.statuses[report.id] = status
        self.publish(ContainerStatus(report.id, ContainerState.ENDED, report.node, exit=ContainerExit(status)))

    @rule(set_point=st.integers(0, 5))
    def scale(self, set_point):
        steps = [0, set_point] if self.indexed else [set_point]
        self.pool.apply(*(Directive("etl", each) for each in steps))
        self.set_point = set_point

    @rule()
    def rerun(self):
        self.pool.execute(Rerun("etl"))

    @rule(index=st.integers(0, 4), healthy=st.none() | st.booleans(), busy=st.none() | st.booleans())
    def report(self, index, healthy, busy):
        with contextlib.suppress(Refused):
            self.pool.report(index, healthy=healthy, busy=busy)

    @rule(pick=PICK, node=st.sampled_from("abcd"), state=st.sampled_from(list(ContainerState)[1:3]), seen=st.booleans())
    def progress(self, pick, node, state, seen):
        if behind := [each for each in self.alive() if each.state < state]:
            report = behind[pick % len(behind)]
            self.publish(ContainerStatus(report.id, state, report.node or node))
            if seen:
                self.pool.observe(self.in_flight[-1])

    @rule(pick=PICK, status=st.sampled_from([*OOM_STATUSES, 0, 1, -100, -102, -1000]), seen=st.booleans())
    def exit(self, pick, status, seen):
        if alive := self.alive():
            self.finish(alive[pick % len(alive)], status)
            if seen:
                self.pool.observe(self.in_flight[-1])

    @rule()
    def honour_releases(self):
        for report in self.alive():
            if report.id in self.pool.releases:
                self.finish(report, ExitStatus.KILLED_BY_CONTROLLER)

    @rule(picks=st.lists(PICK, min_size=1, max_size=4), duplicate=st.booleans())
    def deliver(self, picks, duplicate):
        take = self.in_flight.__getitem__ if duplicate else self.in_flight.pop
        self.pool.observe(*[take(pick % len(self.in_flight)) for pick in picks if self.in_flight])

    @rule(seconds=st.sampled_from([1, 11, 70, 700]))
    def wait(self, seconds):
        self.pool.advance(seconds)

    @rule(restart=st.booleans())
    def reconnect(self, restart):
        self.in_flight.clear()
        if restart:
            for worker in self.pool.core.ledger.owners.values():  # Health alone is meant to be forgotten.
                worker.container.healthy, worker.container.overdue = None, False
                worker.profile.recount(worker)
            before = self.pool.status()
            self.pool.restart(sync=False)
            assert self.pool.status() == before, "the effects left out a change"
        self.pool.snapshot()

    @invariant()
    def the_manager_holds_no_more_than_is_wanted(self):
        requests = {each.id: each for each in self.pool.requests}
        indexes = Counter(requests[each.id].index for each in self.alive())
        assert max(indexes.values(), default=0) <= 1, "an index has two containers"
        assert len(self.kept()) <= self.set_point + self.pool.states.get("draining", 0), "too many containers"

    @invariant()
    def memory_grows_only_after_running_out(self):
        last = {}
        for request in self.pool.requests:
            earlier = last.get(request.index)
            assert request.attempt == (earlier.attempt + 1 if earlier else 1)
            allowed = {256}
            if earlier:
                ran_out = self.statuses[earlier.id] in OOM_STATUSES and earlier.id not in self.stopped_before_exit()
                allowed.add(min(2 * earlier.memory_mb, CAP_MB) if ran_out else earlier.memory_mb)
            assert request.memory_mb in allowed, "wrong size"
            last[request.index] = request

    def stopped_before_exit(self):
        """A late report also draws a release, so only the first word on each container counts."""
        ids = {(each.worker, each.attempt): each.id for each in self.pool.requests}
        stopped = ("stopped", "start_timeout", "unhealthy")
        return {ids[each.worker, each.attempt] for each in self.pool.events if each.cause in stopped}

    def teardown(self):
        """Once faults stop, the manager runs exactly the workers that are wanted."""
        if not (pool := self.pool):
            return
        for _ in range(4):
            self.honour_releases()
            for report in self.alive():
                self.publish(ContainerStatus(report.id, ContainerState.RUNNING, report.node or "a"))
            pool.observe(*self.in_flight, *pool.live.values())
            self.in_flight.clear()
            self.rerun()
            for worker in pool.status().workers:
                pool.report(worker.index, healthy=True)
            pool.advance(40)
        assert len(self.alive()) == len(self.kept()) == self.set_point, "no convergence"
        assert views.is_ready(pool.core, "etl"), "no convergence"
        if self.indexed:
            ids = {each.id for each in self.alive()}
            assert sorted(each.index for each in pool.requests if each.id in ids) == list(range(self.set_point))


TestPoolMachine = PoolMachine.TestCase
TestPoolMachine.settings = SETTINGS


def never_release(monkeypatch):
    stop = Lifecycle.stop

    def silent_stop(self, *arguments):
        stop(self, *arguments)
        self._effects.pending.releases.clear()

    monkeypatch.setattr(Lifecycle, "stop", silent_stop)


def take_every_exit_for_an_oom(monkeypatch):
    monkeypatch.setattr(exits, "diagnose", lambda *_: exits.Diagnosis(exits.Cause.OUT_OF_MEMORY))


@pytest.mark.parametrize(
    ("plant", "message"), [(never_release, "too many|no convergence"), (take_every_exit_for_an_oom, "wrong size")]
)
def test_the_model_catches_a_planted_bug(monkeypatch, plant, message):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=message):
        run_state_machine_as_test(
            PoolMachine, settings=settings(SETTINGS, phases=[Phase.generate], report_multiple_bugs=False)
        )

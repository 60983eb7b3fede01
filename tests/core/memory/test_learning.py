from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import settings

from autoscaler.config.inheritance import resolve
from autoscaler.config.profile import Profile
from autoscaler.core.commands import Rerun, UpdateProfiles
from autoscaler.model.protocol import ContainerExit, ContainerState, ContainerStatus, ExitStatus
from tests.core import test_state_machine as model
from tests.core.harness import MANAGER, Harness, running
from tests.core.stage import Stage

OOM = ExitStatus.EXCEEDED_PHYSICAL_MEMORY


def learning(workers=1, **settings):
    return Harness(workers=workers, learn_memory=True, **settings)


def drain_queue(pool, need_mb, *, slots=10, peaks=True):
    """Plays a manager that serves requests in order, and fills freed room before the pool hears of it."""
    requests, held = {}, []

    def end(container_id, exit):
        return replace(pool.live.pop(container_id), state=ContainerState.ENDED, exit=exit)

    while pool.live:
        requests |= {each.id: each for each in pool.requests[len(requests) :]}
        reports = []
        for request in (requests[each] for each in held):
            need, size = need_mb(request.index), request.memory_mb
            reports.append(end(request.id, ContainerExit(OOM * (need > size), peak_mb=min(need, size) * peaks)))
        held = list(pool.live)[:slots]
        pool.live |= {each: ContainerStatus(each, ContainerState.RUNNING, "a") for each in held}
        pool.advance(30)
        releases = pool.observe(*reports, *(pool.live[each] for each in held)).releases
        assert not set(releases) & set(held), "a worker that had started was stopped"
        if releases:
            pool.observe(*(end(each, ContainerExit(ExitStatus.KILLED_BY_CONTROLLER)) for each in releases))
    assert pool.states == {"done": pool.status().set_point}
    return Counter(event.cause for event in pool.events if event.kind == "exited")


@pytest.mark.parametrize("peaks", [True, False])
def test_a_thousand_workers_do_not_each_climb_the_ladder(peaks):
    pool = learning(1000, memory=64)
    causes = drain_queue(pool, lambda _: 400, peaks=peaks)
    assert causes["out_of_memory"] <= 100  # Each by itself: 3,000.
    assert causes["stopped"] <= 4000
    assert 400 <= pool.status().memory_mb <= 512
    assert pool.status().replacements == {"out_of_memory": causes["out_of_memory"]}


def test_waiting_workers_are_asked_for_again_at_a_smaller_size():
    pool = learning(200, memory=4096)
    assert drain_queue(pool, lambda _: 100)["out_of_memory"] == 0
    assert sum(event.memory_mb == 4096 for event in pool.events if event.kind == "started") <= 30
    assert 100 < pool.status().memory_mb < 150


@pytest.mark.parametrize("peaks", [True, False])
def test_one_large_worker_does_not_enlarge_the_rest(peaks):
    pool = learning(200)
    causes = drain_queue(pool, lambda index: 3000 if index == 50 else 200, peaks=peaks)
    assert causes["out_of_memory"] == 4
    assert pool.status().memory_mb <= 256


def test_nothing_is_learnt_unless_asked_for():
    pool = running(1)
    pool.end(0, OOM)
    pool.run(0, 0, peak_mb=400)
    pool.scale(2)
    assert pool.sizes == [256, 512, 256]


def test_the_size_is_rounded_capped_and_survives_a_restart():
    pool = learning(manager=replace(MANAGER, increment_mb=128), memory=2048, max_memory=4096)
    pool.run(0, 0, seconds=5, peak_mb=600)
    pool.restart()
    pool.scale(2)
    assert pool.request(1).memory_mb == pool.status().memory_mb == 896
    for _ in range(3):
        pool.run(1, OOM)
    pool.run(1, 0, seconds=500, peak_mb=4090)
    pool.restart()
    pool.scale(3)
    assert pool.request(2).memory_mb == 4096


@pytest.mark.parametrize("status", [1, ExitStatus.PREEMPTED])
def test_the_peak_of_a_run_cut_short_can_only_raise_the_size(status):
    pool = learning(2, memory=1024)
    pool.run(0, status, peak_mb=20)
    assert pool.status().memory_mb == 1024
    pool.run(0, 0, peak_mb=100)
    assert pool.status().memory_mb < 200
    pool.run(1, status, peak_mb=200)
    assert 200 < pool.status().memory_mb < 300


def test_a_close_fit_is_no_reason_to_grow():
    pool = learning()
    pool.run(0, 0, peak_mb=250)
    assert pool.status().memory_mb == 256


@pytest.mark.parametrize(("reports", "learns"), [((), False), ((False,), False), ((True, False), True)])
def test_a_worker_that_is_scaled_away_counts_only_if_it_has_finished_some_work(reports, learns):
    pool = running(1, learn_memory=True)
    for busy in reports:
        pool.report(0, busy=busy)
    pool.scale(0)
    pool.end(0, peak_mb=50)
    assert (pool.status().memory_mb < 256) == learns


def test_a_worker_keeps_its_size_until_it_finishes():
    pool = running(2, learn_memory=True, memory=1024, restart="always")
    pool.end(0, 0, peak_mb=100)
    pool.end(1, 1, peak_mb=10)
    assert pool.request(0).memory_mb < 200
    assert pool.request(1).memory_mb == 1024
    pool.run(1, 0, peak_mb=100)
    assert pool.request(1).memory_mb < 200


def test_after_an_oom_a_worker_goes_straight_to_the_large_peaks():
    pool = learning(20, memory=4096)
    for index in range(20):
        pool.run(index, 0, seconds=10, peak_mb=100 if index % 10 else 3000)
    pool.execute(Rerun("etl"))
    assert pool.request(0).memory_mb < 200
    pool.run(0, OOM)
    assert 3000 < pool.request(0).memory_mb < 4096


def test_a_new_version_starts_from_the_learnt_size_unless_it_changes_memory():
    pool = learning(memory=1024)
    pool.run(0, 0, peak_mb=100)
    learnt_mb = pool.status().memory_mb
    pool.restart(command=["work", "harder"])
    assert (pool.status().version, pool.status().memory_mb) == (2, learnt_mb)
    pool.scale(2)
    pool.run(1, 0, peak_mb=10)
    assert pool.status().memory_mb < 50, "the old version's peak still counts"
    pool.restart(memory=2048)
    assert pool.status().memory_mb == 2048


def test_a_new_version_with_the_settings_of_a_superseded_one_starts_from_the_learnt_size():
    pool = Stage(workers=2, learn_memory=True, memory=1024, health="report")
    pool.update("v2")
    pool.finish(*pool.stopping())
    finished, unready = pool.pending()
    pool.grant(finished, unready)
    pool.finish(finished, status=0, peak_mb=100)
    skipped = Profile(**{**pool.settings, "command": ["v3"]})
    pool.core.execute(UpdateProfiles(resolve({"etl": skipped})), pool.now)  # Both updates come in one step.
    pool.update("v2")
    pool.finish(unready)
    assert pool.status().version == 4
    assert [each.memory_mb for each in pool.pending()] == [pool.status().memory_mb] < [1024]


def test_a_rollback_returns_to_what_the_old_version_had_learnt():
    pool = running(2, learn_memory=True, memory=1024, min_healthy=0, on_update_failure="rollback")
    pool.end(0, 0, peak_mb=100)
    learnt_mb = pool.status().memory_mb
    pool.restart(command=["leak"], ready_after=60)
    pool.end(1)
    pool.run(1, OOM)
    assert pool.status().memory_mb > learnt_mb
    pool.run(1, 1)
    assert (pool.status().version, pool.status().memory_mb) == (1, learnt_mb)


def test_what_is_stored_is_bounded():
    pool = learning(restart="always")
    lengths = []
    for _ in range(400):
        pool.run(0, 0, seconds=20, peak_mb=100)
        lengths.append(len(pool.store.profile["etl"]))
    assert lengths[-1] < lengths[200] + 20


class LearningMachine(model.PoolMachine):
    """The harness audits the cap, and that a failure never shrinks a worker."""

    def publish(self, report):
        if not self.pool.settings.get("learn_memory"):
            self.pool.restart(learn_memory=True)
        if report.exit:
            report = replace(report, exit=replace(report.exit, peak_mb=(0, 20, 250, 900)[report.id % 4]))
        super().publish(report)

    def memory_grows_only_after_running_out(self):
        """It does not, here."""


TestLearningMachine = LearningMachine.TestCase
TestLearningMachine.settings = settings(model.SETTINGS, max_examples=40)

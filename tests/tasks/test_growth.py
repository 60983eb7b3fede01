"""By default, a task that outgrows its worker gets more memory while it runs."""

import os

import pytest

from autoscaler import AutoscalerError, Executor, TaskFailed
from autoscaler.model.errors import Reason
from tests.support.waiting import PATIENCE
from tests.tasks import work


@pytest.fixture(params=["cgroup", "watch"])
def start(request, processes):
    def start(workers, **keys):
        try:
            return Executor(workers, manager={"memory_enforcement": request.param}, memory=64, **keys)
        except AutoscalerError as error:
            if error.reason == Reason.UNSUPPORTED and os.environ.get("CI") != "true":
                pytest.skip(str(error))
            raise

    return start


def test_every_task_runs_exactly_once(start, tmp_path):
    needs = [300 if number in (7, 31) else 5 for number in range(60)]
    with start(2) as executor:
        assert list(executor.map(work.use, [tmp_path] * 60, range(60), needs, timeout=PATIENCE)) == needs
    assert [len(work.runs(tmp_path, number)) for number in range(60)] == [1] * 60


def test_a_task_that_passes_the_cap_fails_in_its_first_run(start, tmp_path):
    with start(1, max_memory=200, env={"WAIT_FOR_KILL": "1"}) as executor:
        with pytest.raises(TaskFailed, match="200MiB, which is its cap"):
            executor.submit(work.use, tmp_path, "large", 300).result(PATIENCE)
        assert executor.submit(work.size_mb).result(PATIENCE) == 64
    assert work.runs(tmp_path, "large") == [64]


def test_short_tasks_after_a_large_one_are_not_taken_for_large(processes, tmp_path):
    with Executor(1, memory=64) as executor:
        for _ in range(2):
            executor.submit(work.need, tmp_path, "grows", 128).result(PATIENCE)
        executor.submit(work.use, tmp_path, "large", 80).result(PATIENCE)
        list(executor.map(abs, range(100), timeout=PATIENCE))
        assert executor.submit(work.size_mb).result(PATIENCE) == 64

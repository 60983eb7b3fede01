"""A task that runs out of memory gets more, and no other task pays for that."""

import subprocess
import sys

import pytest

from autoscaler import Executor, TaskFailed
from tests.support.waiting import PATIENCE
from tests.tasks import work

RESTARTING = {"memory": 64, "memory_growth": "restart", "env": {"WAIT_FOR_KILL": "1"}}


@pytest.mark.parametrize("enforcement", ["auto", "watch"])
def test_only_the_large_tasks_are_repeated(processes, tmp_path, enforcement):
    needs = [150 if number in (7, 31) else 5 for number in range(60)]
    with Executor(2, manager={"memory_enforcement": enforcement}, **RESTARTING) as executor:
        assert list(executor.map(work.use, [tmp_path] * 60, range(60), needs, timeout=PATIENCE)) == needs
    runs = [work.runs(tmp_path, number) for number in range(60)]
    assert [len(each) for each, need in zip(runs, needs, strict=True) if need == 5] == [1] * 58
    assert runs[7] == [64, 128, 256]
    assert runs[31][-1] == 256


def test_a_memory_error_gets_more_and_the_worker_gives_it_back(processes, tmp_path):
    with Executor(1, memory=64) as executor:
        assert executor.submit(work.need, tmp_path, "large", 200).result(PATIENCE) == 256
        assert executor.submit(work.size_mb).result(PATIENCE) == 64
    assert work.runs(tmp_path, "large") == [64, 128, 256]


@pytest.mark.parametrize("task", [work.use, work.need])
def test_a_task_fails_alone_at_the_cap(processes, tmp_path, task):
    with Executor(2, max_memory=128, **RESTARTING) as executor:
        large, small = executor.submit(task, tmp_path, "large", 200), executor.map(abs, range(-9, 0))
        with pytest.raises(TaskFailed, match="128MiB, which is its cap; raise max_memory") as failed:
            large.result(PATIENCE)
        assert sum(small) == 45
        assert executor.submit(work.size_mb).result(PATIENCE) == 64
    assert (failed.value.cause, work.runs(tmp_path, "large")) == ("out_of_memory", [64, 128])
    assert ("no room for 200" in str(failed.value.__cause__)) == (task is work.need)


def test_a_leak_by_earlier_tasks_is_not_a_tasks_fault(processes):
    def leak(number):
        leaked = vars(sys).setdefault("leaked", [])
        leaked.append(b"x" * (20 << 20))
        if len(leaked) > 3:  # Where memory is only watched, the kill might otherwise hit a later task.
            raise MemoryError
        return number

    with Executor(1, memory=80, max_memory=80, max_failures=1) as executor:
        assert list(executor.map(leak, range(8), timeout=PATIENCE)) == list(range(8))


@pytest.mark.parametrize(("task", "options"), [(work.use, {"max_tasks_per_child": 1}), (work.need, {})])
def test_large_tasks_do_not_each_climb_the_ladder(processes, tmp_path, task, options):
    count = 12 if options else 200
    with Executor(1, **RESTARTING, **options) as executor:
        list(executor.map(task, [tmp_path] * count, range(count), [130] * count))
    assert sum(len(work.runs(tmp_path, number)) > 1 for number in range(count)) <= (4 if options else 10)


def test_idle_workers_make_room_for_an_enlarged_one(processes, tmp_path):
    with Executor(4, manager={"memory": 256}, idle_timeout="1h", memory=64) as executor:
        assert list(executor.map(work.meet, [tmp_path] * 4, "abcd", [4] * 4, timeout=PATIENCE)) == list("abcd")
        assert executor.submit(work.need, tmp_path, "large", 256).result(PATIENCE) == 256
        assert len(list(executor.map(work.meet, [tmp_path] * 4, "efgh", [8] * 4, timeout=PATIENCE))) == 4


def test_busy_workers_make_room_in_the_end_though_the_queue_never_drains(processes, tmp_path, monkeypatch):
    monkeypatch.setattr("autoscaler.tasks.capacity._STARVATION_SECONDS", 0.1)
    with Executor(2, manager={"memory": 128}, memory=64) as executor:
        assert len(list(executor.map(work.meet, [tmp_path] * 2, "ab", [2] * 2, timeout=PATIENCE))) == 2
        large = executor.submit(work.need, tmp_path, "large", 128)
        small = [executor.submit(work.square_slowly, 1) for _ in range(20_000)]
        assert large.result(PATIENCE) == 128
        assert not small[-1].done()
        executor.shutdown(cancel_futures=True)


def test_a_task_whose_child_is_killed_for_memory_does_not_pass_for_a_success(processes):
    hog = "import os, time; b = b'x' * (90 << 20); time.sleep(60 * (os.getenv('AUTOSCALER_MEMORY_MB') == '64'))"
    hog += "; print(1)"
    with Executor(1, **RESTARTING) as executor:
        task = executor.submit(subprocess.check_output, ["sh", "-c", '"$0" -c "$1" | wc -l', sys.executable, hog])
        assert int(task.result(PATIENCE)) == 1

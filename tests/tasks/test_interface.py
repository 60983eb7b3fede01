"""The `Executor` behaves as `ProcessPoolExecutor` does."""

import asyncio
import gc
import itertools
import os
import pickle
import sys
import threading
import weakref
from concurrent import futures
from pathlib import Path

import numpy
import pytest

from autoscaler import Executor, InvalidInput, TaskFailed
from autoscaler.tasks import pickling
from autoscaler.tasks.cores import usable_cores
from tests.support.waiting import PATIENCE, wait_until
from tests.tasks import work


def test_submit_passes_arguments_and_returns_a_standard_future(shared):
    future = shared.submit(dict, [("a", 1)], fn=2, self=3)
    assert isinstance(shared, futures.Executor)
    assert futures.wait([future], PATIENCE).done == {future}
    assert future.result() == {"a": 1, "fn": 2, "self": 3}


@pytest.mark.parametrize("options", [{}, {"chunksize": 7}, {"buffersize": 2}, {"chunksize": 3, "buffersize": 1}])
def test_map_keeps_the_order_and_stops_at_the_shortest_iterable(shared, options):
    assert list(shared.map(pow, range(40), [2] * 30, **options)) == [each**2 for each in range(30)]


def test_buffersize_bounds_how_much_of_the_input_is_read(shared):
    numbers = itertools.count()
    results = shared.map(abs, numbers, buffersize=3)
    assert (next(results), next(results)) == (0, 1)
    assert next(numbers) == 5


def test_a_map_that_times_out_cancels_its_waiting_tasks(processes, tmp_path):
    with Executor(1) as executor:
        results = executor.map(work.hold, [tmp_path] * 3, "abc", timeout=0)
        with pytest.raises(TimeoutError):
            next(results)
        (tmp_path / "go").touch()
    assert work.runs(tmp_path, "b") == work.runs(tmp_path, "c") == []


@pytest.mark.parametrize("error", [KeyError, SystemExit, KeyboardInterrupt, StopIteration])
def test_an_exception_is_raised_as_it_is_with_its_traceback_and_not_retried(shared, tmp_path, error):
    def fail():
        work.record(tmp_path, "task")
        raise error("why")

    raised = shared.submit(fail).exception(PATIENCE)
    assert (type(raised), raised.args) == (error, ("why",))
    assert 'raise error("why")' in str(raised.__cause__)
    assert len(work.runs(tmp_path, "task")) == 1


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ((work.identity, threading.Lock()), TypeError, "cannot pickle"),
        ((work.identity, work.Unloadable()), ValueError, "not a number"),
        ((threading.Lock,), TypeError, "cannot pickle"),
        ((work.Unloadable,), ValueError, "not a number"),
        ((lambda: work.throw(KeyError, threading.Lock()),), pickle.PicklingError, "raised KeyError"),
        ((work.throw, work.NeedsTwo, 1, 2), pickle.UnpicklingError, "cannot be unpickled"),
    ],
)
def test_what_cannot_be_pickled_either_way_fails_only_its_own_future(shared, call, error, words):
    bad, good = shared.submit(*call), shared.submit(abs, -1)
    with pytest.raises(error, match=words):
        bad.result(PATIENCE)
    assert good.result(PATIENCE) == 1


def test_a_task_over_the_size_limit_is_refused(shared, monkeypatch):
    monkeypatch.setattr(pickling, "MAX_PICKLE_BYTES", 1 << 20)
    with pytest.raises(InvalidInput, match="over the limit"):
        shared.submit(len, bytes(2 << 20)).result(PATIENCE)


@pytest.mark.parametrize("length", [0, 65_400, 65_536, 5_000_000])
def test_bytes_of_any_length_go_there_and_back(shared, length):
    data = os.urandom(length)
    assert shared.submit(work.identity, [data, bytearray(data)]).result(PATIENCE) == [data, bytearray(data)]


@pytest.mark.parametrize("order", "CF")
def test_an_array_keeps_its_layout_and_can_be_written(shared, order):
    array = numpy.arange(300_000.0).reshape(500, 600).copy(order)
    returned = shared.submit(lambda each: numpy.add(each, 1, out=each), array).result(PATIENCE)
    assert numpy.array_equal(returned, array + 1)
    assert returned.flags.writeable


def test_a_closure_is_sent_as_it_is_at_each_submission(shared):
    values = []
    count = lambda: len(values)  # noqa: E731
    for expected in range(4):
        assert shared.submit(count).result(PATIENCE) == expected
        values.append(None)


def test_asyncio_can_run_in_it(shared):
    async def main():
        return await asyncio.gather(*(asyncio.get_running_loop().run_in_executor(shared, abs, -n) for n in range(3)))

    assert asyncio.run(main()) == [0, 1, 2]


def test_no_reference_is_kept_to_finished_work(shared):
    kept = {1, 2}
    function = lambda value, kept=kept: {len(value)}  # noqa: E731
    argument = {3}
    future = shared.submit(function, argument)
    references = [weakref.ref(each) for each in (function, kept, argument, future, future.result(PATIENCE))]
    del function, kept, argument, future
    wait_until(lambda: gc.collect() >= 0 and not any(each() for each in references))


def test_a_callback_that_exits_harms_no_other_future(shared, tmp_path):
    held = shared.submit(work.hold, tmp_path, "held")
    held.add_done_callback(lambda _: sys.exit(1))
    (tmp_path / "go").touch()
    held.result(PATIENCE)
    assert shared.submit(abs, -1).result(PATIENCE) == 1


@pytest.mark.parametrize("loader", [str, sys.exit])
def test_an_exception_that_loads_as_no_exception_fails_only_its_own_future(shared, loader):
    class Odd(Exception):
        def __reduce__(self):
            return loader, ("text",)

    assert isinstance(shared.submit(work.throw, Odd).exception(PATIENCE), pickle.UnpicklingError)
    assert shared.submit(abs, -1).result(PATIENCE) == 1


def test_a_callback_may_submit(shared):
    second = futures.Future()
    shared.submit(abs, -1).add_done_callback(lambda done: second.set_result(shared.submit(pow, 2, done.result())))
    assert second.result(PATIENCE).result(PATIENCE) == 2


def test_a_waiting_task_can_be_cancelled_and_a_running_one_cannot(processes, tmp_path):
    with Executor(1) as executor:
        running, waiting, last = (executor.submit(work.hold, tmp_path, name) for name in "abc")
        wait_until(lambda: work.runs(tmp_path, "a"))
        assert (running.running(), running.cancel(), waiting.cancel()) == (True, False, True)
        executor.shutdown(wait=False, cancel_futures=True)
        with pytest.raises(RuntimeError, match="after shutdown"):
            executor.submit(abs, 1)
        assert not futures.wait([waiting, last], PATIENCE).not_done
        (tmp_path / "go").touch()
    assert (running.exception(), last.cancelled(), work.runs(tmp_path, "b")) == (None, True, [])


def test_shutdown_finishes_the_tasks_prints_their_output_and_leaves_nothing(processes, capsys):
    with Executor(2) as executor:
        submitted = [executor.submit(print, "line", each) for each in range(20)]
        executor.submit(lambda: print("warning", file=sys.stderr))
        executor.submit(os.system, "printf 'from a child'")
    out, err = capsys.readouterr()
    assert all(each.done() for each in submitted)
    assert sorted(out.replace("from a child", "", 1).split("\n"))[-20:] == sorted(f"line {each}" for each in range(20))
    assert ("from a child" in out, err) == (True, "warning\n")
    assert not processes.all()
    assert not list(Path(os.environ["TMPDIR"]).iterdir())


def test_an_executor_that_is_dropped_finishes_its_tasks_and_ends(processes):
    assert Executor(1).submit(abs, -2).result(PATIENCE) == 2
    wait_until(lambda: not processes.all())


def test_each_worker_is_initialized_and_replaced_after_max_tasks_per_child(processes):
    options = {"initializer": os.putenv, "initargs": ("GREETING", "hello"), "max_tasks_per_child": 2}
    with Executor(1, **options) as executor:
        pids = [executor.submit(os.getpid) for _ in range(7)]
        assert executor.submit(os.system, 'test "$GREETING" = hello').result(PATIENCE) == 0
    assert [len(list(group)) for _, group in itertools.groupby(each.result() for each in pids)] == [2, 2, 2, 1]


def test_workers_start_on_demand_up_to_the_limit_and_go_when_idle(processes, tmp_path):
    with Executor(3, idle_timeout=0.2) as executor:
        assert not processes.workers()
        held = [executor.submit(work.hold, tmp_path, name) for name in "abcde"]
        wait_until(lambda: all(work.runs(tmp_path, name) for name in "abc"))
        assert len(processes.workers()) == 3
        (tmp_path / "go").touch()
        assert len({each.result(PATIENCE) for each in held}) == 3
        wait_until(lambda: not processes.workers())
        assert executor.submit(abs, -1).result(PATIENCE) == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"max_workers": 0}, "max_workers"),
        ({"max_workers": 10**6}, "max_workers"),
        ({"max_tasks_per_child": 0}, "max_tasks_per_child"),
        ({"task_timeout": "soon"}, "task_timeout"),
        ({"memmory": 64}, "did you mean 'memory'"),
        ({"memory": "2GiB", "max_memory": "1GiB"}, "^memory: 2GiB is above max_memory"),
        ({"memory": "900TiB", "max_memory": "900TiB"}, "^memory: .* more than this machine"),
        ({"indexed": True}, "indexed: does not apply"),
        ({"mp_context": "spawn"}, "mp_context"),
        ({"manager": "nomad"}, "max_workers: is required on a cluster"),
    ],
)
def test_a_bad_argument_is_refused_by_name(processes, arguments, words):
    with pytest.raises(InvalidInput, match=words):
        Executor(**arguments)


def test_task_failed_survives_pickling():
    error = pickle.loads(pickle.dumps(TaskFailed("why", "crashed")))
    assert (str(error), error.cause, error.reason) == ("why", "crashed", "TASK_FAILED")


@pytest.mark.parametrize(
    ("files", "most"),
    [
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_the_usable_cores_follow_a_containers_quota(tmp_path, files, most):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == (most or usable_cores(tmp_path / "absent"))

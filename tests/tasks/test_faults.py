"""Whatever dies, every future resolves once, and a fault stays with the task that caused it."""

import os
import pickle
import random
import signal
import socket
import time
from concurrent import futures
from contextlib import suppress

import psutil
import pytest

from autoscaler import Executor, TaskFailed
from autoscaler.tasks import wire
from tests.support.waiting import PATIENCE, wait_until
from tests.tasks import work


@pytest.mark.parametrize("code", [0, 3])
def test_a_crashing_task_fails_alone_after_max_failures(processes, tmp_path, code):
    with Executor(1, max_failures=4) as executor:
        times = {"always": 99, "thrice": 3, "never": 0}
        tasks = {name: executor.submit(work.crash, tmp_path, name, code, count) for name, count in times.items()}
        with pytest.raises(TaskFailed, match=f"has failed 4 times.* code {code}") as failed:
            tasks["always"].result(PATIENCE)
    assert failed.value.cause == "crashed"
    assert (tasks["thrice"].result(), tasks["never"].result()) == ("thrice", "never")
    assert [len(work.runs(tmp_path, name)) for name in times] == [4, 4, 1]


def test_a_task_that_overruns_is_stopped_retried_and_failed(processes, tmp_path):
    with Executor(1, task_timeout=0.2, max_failures=2) as executor:
        with pytest.raises(TaskFailed, match=r"has failed 2 times.*longer than task_timeout") as failed:
            executor.submit(time.sleep, 3600).result(PATIENCE)
        assert failed.value.cause == "task_timeout"


def test_losing_the_manager_repeats_the_running_task_and_counts_no_failure(processes, tmp_path):
    with Executor(1, max_failures=1) as executor:
        done, running = executor.submit(work.record, tmp_path, "done"), executor.submit(work.hold, tmp_path, "held")
        wait_until(lambda: work.runs(tmp_path, "held"))
        processes.managers()[0].kill()
        wait_until(lambda: len(work.runs(tmp_path, "held")) == 2)
        (tmp_path / "go").touch()
    assert (done.result(), running.exception(), len(work.runs(tmp_path, "done"))) == (1, None, 1)


def test_a_preempted_task_runs_again_and_counts_no_failure(processes, tmp_path):
    with Executor(1, max_failures=1) as executor:
        running = executor.submit(work.hold, tmp_path, "held")
        wait_until(lambda: work.runs(tmp_path, "held"))
        executor._dispatcher._pool.preempt("worker-0")
        wait_until(lambda: len(work.runs(tmp_path, "held")) == 2)
        (tmp_path / "go").touch()
    assert (running.exception(), len(work.runs(tmp_path, "held"))) == (None, 2)


def test_tasks_fail_if_no_worker_gets_a_container_in_time(processes):
    with Executor(1, allocation_timeout=0.2) as executor:
        executor._dispatcher._pool.edit_node("local", state="paused")
        with pytest.raises(TaskFailed, match="none got a container within allocation_timeout") as failed:
            executor.submit(abs, -1).result(PATIENCE)
    assert failed.value.cause == "allocation_timeout"


def test_killing_idle_workers_harms_no_later_task(processes):
    with Executor(1, max_failures=1, idle_timeout="1h") as executor:
        for _ in range(6):
            worker = psutil.Process(executor.submit(os.getpid).result(PATIENCE))
            worker.kill()
        assert executor.submit(abs, -1).result(PATIENCE) == 1


def test_under_random_kills_every_future_resolves_once_with_its_value(processes):
    choose, resolved = random.Random(12), []
    with Executor(3, max_failures=100) as executor:
        tasks = [executor.submit(work.square_slowly, number) for number in range(600)]
        for task in tasks:
            task.add_done_callback(resolved.append)
        for milestone in range(20, 560, 45):
            tasks[milestone].result(PATIENCE)
            victims = processes.managers() if milestone % 4 == 1 else processes.workers()
            with suppress(psutil.NoSuchProcess, IndexError):
                choose.choice(victims).kill()
    assert [each.result() for each in tasks] == [number * number for number in range(600)]
    assert sorted(map(id, resolved)) == sorted(map(id, tasks))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"initializer": work.throw, "initargs": (KeyError, "no database")}, "KeyError: 'no database'"),
        ({"command": ["/no/such/python"]}, "/no/such/python"),
        ({"constraints": ["node.labels.gpu == yes"]}, "no node meets the constraints"),
    ],
)
def test_if_no_worker_can_start_the_futures_fail_with_the_reason(processes, options, words):
    with Executor(2, **options) as executor:
        tasks = [executor.submit(abs, each) for each in range(5)]
        assert not futures.wait(tasks, PATIENCE).not_done
    for task in tasks:
        with pytest.raises(TaskFailed, match=f"(?s)no worker could start: .*{words}"):
            task.result()


def test_later_tasks_try_again_after_workers_could_not_start(processes, tmp_path):
    with Executor(1, initializer=os.stat, initargs=(tmp_path / "needed",)) as executor:
        assert isinstance(executor.submit(abs, -1).exception(PATIENCE), TaskFailed)
        (tmp_path / "needed").touch()
        assert executor.submit(abs, -1).result(PATIENCE) == 1


def test_ctrl_c_stops_the_running_tasks_and_cancels_the_rest(processes, tmp_path):
    with pytest.raises(KeyboardInterrupt), Executor(1) as executor:
        running, waiting = (executor.submit(work.hold, tmp_path, name) for name in "ab")
        wait_until(lambda: work.runs(tmp_path, "a"))
        signal.raise_signal(signal.SIGINT)
    assert (running.exception(0).cause, waiting.cancelled(), processes.all()) == ("stopped", True, [])


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("opening", ["no hello", "wrong token", "token in use", "too long"])
def test_nothing_from_a_peer_without_its_own_token_is_unpickled(processes, tmp_path, opening):
    def message(kind, body, length=None):
        return wire.HEADER.pack(kind, wire.VERSION, length or len(body)) + body

    with Executor(1, idle_timeout="1h") as executor, socket.socket(socket.AF_UNIX) as peer:
        environment = psutil.Process(executor.submit(os.getpid).result(PATIENCE)).environ()
        openings = {
            "no hello": b"",
            "wrong token": message(wire.Kind.HELLO, b"worker-0.2.abcdef"),
            "token in use": message(wire.Kind.HELLO, environment["AUTOSCALER_TOKEN"].encode()),
            "too long": message(wire.Kind.HELLO, b"", length=2**60),
        }
        peer.settimeout(PATIENCE)
        peer.connect(environment["AUTOSCALER_TASK_SOCKET"])
        peer.sendall(openings[opening] + message(wire.Kind.RETURNED, pickle.dumps(Marker(tmp_path / "unpickled"))))
        assert peer.makefile("rb").read()[:1] in (b"", bytes([wire.Kind.REFUSED]))
        assert executor.submit(abs, -1).result(PATIENCE) == 1
    assert not (tmp_path / "unpickled").exists()


def test_a_slow_callback_does_not_make_another_task_time_out(processes, tmp_path):
    (other := tmp_path / "other").mkdir()

    def outlast_the_timeout(_):
        (other / "go").touch()
        overdue = time.monotonic() + 1
        wait_until(lambda: time.monotonic() > overdue)

    with Executor(2, task_timeout=1) as executor:
        list(executor.map(work.meet, [tmp_path] * 2, "ab", [2] * 2))
        executor.submit(work.hold, other, "punctual")
        executor.submit(work.hold, tmp_path, "first").add_done_callback(outlast_the_timeout)
        (tmp_path / "go").touch()
    assert len(work.runs(other, "punctual")) == 1

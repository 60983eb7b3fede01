"""`Executor`: a `concurrent.futures.Executor` whose workers are a pool's."""

from __future__ import annotations

import atexit
import multiprocessing
import os
import pickle
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from functools import partial
from itertools import islice
from typing import Any, Literal, ParamSpec, TypeVar

from autoscaler.api.pool import ManagerTable
from autoscaler.config import parsers
from autoscaler.model.errors import AutoscalerError, Reason, quoted
from autoscaler.model.limits import MAX_TASKS
from autoscaler.model.status import OutputLine
from autoscaler.tasks.calls import Call, FunctionCache
from autoscaler.tasks.dispatcher import Dispatcher
from autoscaler.tasks.pickling import dump_call, main_globals
from autoscaler.tasks.pool import TaskPool
from autoscaler.tasks.wire import CallSetup, Kind

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A Python worker has nothing to do on SIGTERM, so a longer grace would only delay the retry of a task that ignores it.
_GRACE = 5
_positive = parsers.integer(1, MAX_TASKS)


class Executor(futures.Executor):
    """Runs calls in worker processes, as `ProcessPoolExecutor` does, on this machine or on a cluster.

    A task that runs out of memory gets more, and one whose worker is lost runs again. No other task is affected. A task
    that cannot be finished fails with `TaskFailed`.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        manager: ManagerTable | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        max_tasks_per_child: int | None = None,
        task_timeout: float | str | None = None,
        advertise: str | None = None,
        **profile_keys: Any,
    ) -> None:
        """Starts the pool. Its workers start when there are tasks, and go when they are idle.

        Args:
            max_workers: The most tasks that run at once. The default is the usable cores. A cluster requires it.
            manager: A pool file's `[manager]` table, or only its kind, such as "kubernetes". The default is "local".
            initializer: Called with `initargs` in each worker, before its first task.
            initargs: The arguments of `initializer`.
            max_tasks_per_child: The tasks after which a worker is replaced with a fresh one.
            task_timeout: Seconds, or a duration such as "5m". A longer attempt is stopped, and counts as a failure.
            advertise: "HOST" or "HOST:PORT", at which workers on other machines can reach this process.
            profile_keys: The workers' settings, such as `memory`, `max_memory`, `cores`, `env` and `image`.

        Raises:
            InvalidInput: An argument is malformed, or does not suit the manager.
            AutoscalerError: With the reason UNAVAILABLE, if the manager cannot be reached.
        """
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be a callable, not {quoted(initializer)}")
        max_tasks_per_child = _optional("max_tasks_per_child", max_tasks_per_child, _positive)
        timeout = _optional("task_timeout", task_timeout, parsers.timeout)
        setup = partial(_setup_message, b"".join(dump_call((initializer, tuple(initargs)))) if initializer else b"")
        keys = {"grace": _GRACE, **profile_keys, "max_workers": max_workers}
        pool = TaskPool(keys, name="executor", manager=manager, advertise=advertise, on_output=_print_line)
        self._max_workers = pool.spec.max_workers  # Dask and other libraries read this from any executor.
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._is_shut_down = False
        self._functions = FunctionCache()
        self._dispatcher = Dispatcher(pool, setup, max_tasks_per_child=max_tasks_per_child, task_timeout=timeout)
        weakref.finalize(self, self._dispatcher.close).atexit = False
        # Registered after the pool's own handler, so that it runs first.
        atexit.register(_finish_at_exit, weakref.ref(self._dispatcher), self._pid)

    def submit(
        self, fn: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        """Schedules `fn(*args, **kwargs)`, and returns its future.

        Raises:
            RuntimeError: The executor has been shut down.
        """
        return self._submit(Kind.CALL, fn, (args, kwargs))

    def _submit(self, kind: Kind, function: Callable[..., Any], arguments: object) -> Future[Any]:
        if os.getpid() != self._pid:
            raise AutoscalerError("an executor belongs to the process that made it, not to a fork", Reason.UNSUPPORTED)
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            call = Call(self._functions, kind, function, arguments)
            self._dispatcher.submit(call)
        return call.future

    def map(
        self,
        fn: Callable[..., Result],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[Result]:
        """Returns an iterator like `map(fn, *iterables)`, whose calls run in the workers.

        Args:
            fn: The function to call.
            iterables: Its arguments: one iterable for each.
            timeout: The seconds from this call after which the iterator raises `TimeoutError`.
            chunksize: The calls that make up one task. They are sent, timed and retried together.
            buffersize: The most tasks that are submitted ahead of the iterator. By default, all are submitted at once.

        Raises:
            InvalidInput: `chunksize` or `buffersize` is not a whole number of at least 1.
        """
        chunksize = _optional("chunksize", chunksize, _positive) or 1
        buffersize = _optional("buffersize", buffersize, _positive)
        deadline = None if timeout is None else time.monotonic() + timeout
        rows = zip(*iterables, strict=False)
        chunks = iter(lambda: list(islice(rows, chunksize)), [])
        unsubmitted = (self._submit(Kind.CALL_EACH, fn, chunk) for chunk in chunks)
        return self._results(deque(islice(unsubmitted, buffersize)), unsubmitted, deadline)

    def _results(
        self, submitted: deque[Future[Any]], unsubmitted: Iterator[Future[Any]], deadline: float | None
    ) -> Iterator[Any]:
        try:
            while submitted:
                results = deque(submitted[0].result(None if deadline is None else deadline - time.monotonic()))
                submitted.popleft()
                submitted.extend(islice(unsubmitted, 1))
                while results:
                    yield results.popleft()
        finally:
            while submitted:
                submitted.pop().cancel()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more tasks, and ends the pool once those that it has are done.

        Args:
            wait: Whether to return only when the workers are gone. An interruption of the wait stops them at once.
            cancel_futures: Whether to cancel the tasks that have not started.

        Raises:
            AutoscalerError: With the reason WORKERS_LEFT, if the manager cannot confirm that the workers are gone.
        """
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._is_shut_down = True
        if cancel_futures:
            self._dispatcher.cancel_queued()
        self._dispatcher.close()
        if wait:
            _wait(self._dispatcher)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> Literal[False]:
        if isinstance(error, KeyboardInterrupt):
            self._abort()
        self.shutdown()
        return False

    def _abort(self) -> None:
        """Cancels the tasks that wait, and stops those that run."""
        if os.getpid() == self._pid:
            _abort(self._dispatcher)


def _optional(name: str, value: object, read: parsers.Reader) -> Any:
    with parsers.located(name):
        return None if value is None else read(value)


def _setup_message(initializer: bytes) -> tuple[Kind, Sequence[bytes]]:
    folders = [folder for folder in sys.path if isinstance(folder, str)]
    try:
        path = list(map(os.path.abspath, folders))
    except FileNotFoundError:  # The working directory has been deleted.
        path = list(filter(os.path.isabs, folders))
    authkey = bytes(multiprocessing.current_process().authkey)
    package = main_globals().get("__package__")
    setup = CallSetup(sys.version_info[:2], sys.executable, path, list(sys.argv), package, authkey, initializer)
    return Kind.SET_UP_CALLS, [pickle.dumps(setup)]


def _print_line(line: OutputLine) -> None:
    """Writes to the driver's current streams, so that a notebook shows the line too."""
    if stream := sys.stderr if line.stderr else sys.stdout:
        stream.write(line.text + "\n")
        stream.flush()


def _abort(dispatcher: Dispatcher) -> None:
    dispatcher.cancel_queued()
    dispatcher.abort()


def _wait(dispatcher: Dispatcher) -> None:
    """Waits for the pool to end, and passes Ctrl-C on, since the terminal's signal does not reach the workers."""
    try:
        dispatcher.wait()
    except KeyboardInterrupt:
        _abort(dispatcher)
        dispatcher.wait()
        raise


def _finish_at_exit(reference: weakref.ref[Dispatcher], pid: int) -> None:
    """Lets the tasks finish before the program exits, as `ProcessPoolExecutor` does, unless Ctrl-C is why it exits."""
    if (dispatcher := reference()) and os.getpid() == pid:
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            _abort(dispatcher)
        dispatcher.close()
        _wait(dispatcher)

"""Runs an `Executor`'s calls in a worker."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from autoscaler.tasks.pickling import dump_result, load_call, main_globals
from autoscaler.tasks.wire import CallSetup, Kind
from autoscaler.tasks.worker.channel import Channel
from autoscaler.tasks.worker.meter import OomCounter, PeakMeter

# A shorter task has no time to take much memory, and measuring it would cost more than running it.
_SHORTEST_MEASURED_SECONDS = 0.001


def serve_calls(channel: Channel, setup: bytes) -> NoReturn:
    """Sets the interpreter up like the driver's, and runs calls until `DriverGone` is raised."""
    oom_counter, meter = OomCounter(), PeakMeter()
    caller = _Caller(pickle.loads(setup))
    channel.send(Kind.READY)
    peak_mb, was_long, pid = meter.take_peak_mb(), False, os.getpid()
    while True:
        kind, body = channel.receive()
        if kind == Kind.FUNCTION:
            caller.use(body)
            continue
        began, arguments = time.monotonic(), [body]
        del body  # Leaves the list as the only holder, so that the pickle is freed before the call.
        outcome, pieces = caller.call(arguments, each=kind == Kind.CALL_EACH)
        if os.getpid() != pid:  # The task forked, and its child returned too.
            os._exit(0)
        is_long = time.monotonic() - began >= _SHORTEST_MEASURED_SECONDS
        if is_long or was_long:  # Short tasks repeat the last reading, which must not be a long task's peak.
            peak_mb = meter.take_peak_mb()
            if oom_counter.has_killed():
                outcome, pieces = Kind.OUT_OF_MEMORY, []
        was_long = is_long
        channel.send(outcome, pieces, peak_mb)
        del pieces


class _Caller:
    def __init__(self, setup: CallSetup) -> None:
        _imitate_driver(setup)
        self._pickled_function = b""
        self._function: Callable[..., Any] | None = None
        self._initialized_names: list[str] = []
        if setup.initializer:
            blank = set(main_globals())
            initializer, arguments = load_call(setup.initializer)
            initializer(*arguments)
            self._initialized_names = [name for name in main_globals() if name not in blank]

    def use(self, pickled_function: bytes) -> None:
        self._pickled_function, self._function = pickled_function, None

    def call(self, pickled_arguments: list[bytes], *, each: bool) -> tuple[Kind, Sequence[bytes]]:
        """Runs a call, and returns the message that reports it. It takes the arguments out of their list."""
        try:
            function = self._function or self._load(self._pickled_function)
            # Any other callable may have state, which must start afresh for each task.
            self._function = function if isinstance(function, FunctionType) else None
            arguments = self._load(pickled_arguments.pop())
            result = [function(*row) for row in arguments] if each else function(*arguments[0], **arguments[1])
            del arguments
            return Kind.RETURNED, dump_result(result)
        except MemoryError as error:
            traceback.clear_frames(error.__traceback__)
            return Kind.OUT_OF_MEMORY, [_dump_exception(error)]
        except BaseException as error:
            return Kind.RAISED, [_dump_exception(error)]

    def _load(self, data: bytes) -> Any:
        """Unpickles, keeping the globals that the initializer has used: a function brings the driver's values."""
        if not self._initialized_names:
            return load_call(data)
        namespace = main_globals()
        kept = {name: namespace[name] for name in self._initialized_names if name in namespace}
        try:
            return load_call(data)
        finally:
            namespace.update(kept)


def _imitate_driver(setup: CallSetup) -> None:
    if setup.python_version != sys.version_info[:2]:
        ours, theirs = (".".join(map(str, each)) for each in (sys.version_info[:2], setup.python_version))
        sys.exit(f"autoscaler: the worker has Python {ours} and the driver {theirs}; functions need the same version")
    if setup.executable == sys.executable:
        sys.path[:] = dict.fromkeys([*setup.path, *sys.path])
    with suppress(FileNotFoundError):  # The working directory may have been deleted.
        sys.path.append(os.getcwd())  # Shipped files are here.
    sys.argv = setup.argv
    sys.modules["__main__"] = ModuleType("__main__")
    main_globals()["__package__"] = setup.package
    multiprocessing.current_process().authkey = setup.authkey


def _formatted(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def _dump_exception(error: BaseException) -> bytes:
    """Pickles the exception apart from its traceback, so that the traceback arrives even if it cannot be loaded."""
    try:
        return pickle.dumps((_formatted(error), b"".join(dump_result(error))))
    except BaseException as unpicklable:
        substitute = pickle.PicklingError(f"the task raised {type(error).__name__}, which cannot be pickled")
        return pickle.dumps((_formatted(unpicklable), pickle.dumps(substitute)))

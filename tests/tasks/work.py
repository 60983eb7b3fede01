"""Tasks for the tests. Workers import this module, so it must stay light."""

import os
import time
from pathlib import Path


def runs(folder, name):
    """Returns the worker size, in MiB, with which each run of the named task began."""
    log = Path(folder, f"{name}.runs")
    return [int(word) for word in log.read_text().split()] if log.exists() else []


def record(folder, name):
    """Notes a run of the named task, and returns its number, from 1."""
    with Path(folder, f"{name}.runs").open("a") as log:
        log.write(f"{size_mb()}\n")
    return len(runs(folder, name))


def size_mb():
    return int(os.environ["AUTOSCALER_MEMORY_MB"])


def use(folder, name, megabytes):
    record(folder, name)
    block = b"x" * (megabytes << 20)
    # Where memory is only watched, the kill comes with the next sample.
    while megabytes > size_mb() and os.environ.get("WAIT_FOR_KILL"):
        time.sleep(1)
    return len(block) >> 20


def need(folder, name, megabytes):
    """Raises MemoryError in a worker that is smaller than `megabytes`."""
    record(folder, name)
    if size_mb() < megabytes:
        raise MemoryError(f"no room for {megabytes}")
    return size_mb()


def hold(folder, name):
    """Runs until the file `go` exists, and returns the worker's process id."""
    Path(folder, f"{name}.pid").write_text(str(os.getpid()))
    record(folder, name)
    while not Path(folder, "go").exists():
        time.sleep(0.005)
    return os.getpid()


def meet(folder, name, count):
    """Returns only once `count` tasks have called it at the same time."""
    Path(folder, f"{name}.here").touch()
    while len(list(Path(folder).glob("*.here"))) < count:
        time.sleep(0.005)
    return name


def crash(folder, name, code, times):
    if record(folder, name) <= times:
        os._exit(code)
    return name


def square_slowly(number):
    time.sleep(0.005)
    return number * number


def identity(value):
    return value


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def throw(make_error, *arguments):
    raise make_error(*arguments)

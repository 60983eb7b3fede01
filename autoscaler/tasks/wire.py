"""The messages between a driver and its task workers. Each is a fixed header and a body."""

from __future__ import annotations

import struct
from enum import IntEnum
from typing import NamedTuple

VERSION = 2
"""Raised with any change to the messages. A worker of another version is refused."""

HEADER = struct.Struct("<BIQ")
"""The kind, a number whose meaning depends on the kind, and the length of the body."""

COMMAND_EXIT = struct.Struct("<B?")
"""A command's exit status, and whether the worker would have seen an OOM kill."""

FORWARD_SIGTERM = b"forward SIGTERM"
"""Tells a worker that the manager's stop signal may not reach its command."""

STOP_SIGNAL = "AUTOSCALER_STOP_SIGNAL"
"""The variable that names a worker's stop signal, if that is not SIGTERM."""


class Kind(IntEnum):
    # From a worker.
    HELLO = 1
    """The first message. The number is `VERSION`, and the body is the token of the worker's attempt."""
    READY = 2
    RETURNED = 3
    """The body is the pickled result. In this and the next three, the number is the task's peak memory in MiB."""
    RAISED = 4
    """The body is a pickled pair: the traceback as text, and the pickled exception."""
    OUT_OF_MEMORY = 5
    """The task raised `MemoryError`, with a body as for RAISED; or the kernel killed one of its processes."""
    EXITED = 6
    """The body is a `COMMAND_EXIT`. If the command can never be launched, the reason follows."""
    STDOUT = 7
    STDERR = 8

    # From the driver.
    REFUSED = 20
    """The answer to a bad HELLO. The body says why."""
    SET_UP_CALLS = 21
    """The answer to HELLO from an `Executor`. The body is a pickled `CallSetup`."""
    SET_UP_COMMANDS = 22
    """The answer to HELLO from `autoscaler map`. The body is `FORWARD_SIGTERM`, or empty."""
    FUNCTION = 23
    """The body is the pickled function of all calls until the next FUNCTION."""
    CALL = 24
    """The body is the pickled arguments and keyword arguments of one call."""
    CALL_EACH = 25
    """The body is a pickled list of argument tuples. The result is the list of the calls' results."""
    COMMAND = 26
    """The body is a command's arguments, separated by NUL."""
    VARIABLES = 27
    """The body is NAME=VALUE pairs, separated by NUL, for the environment of all later commands."""


class Message(NamedTuple):
    kind: int
    number: int
    body: bytes | bytearray


class CallSetup(NamedTuple):
    """What a worker needs to load the driver's functions as the driver would."""

    python_version: tuple[int, int]
    executable: str
    path: list[str]
    argv: list[str]
    package: str | None
    """The package of a driver that was run with `-m`, for its functions' relative imports."""
    authkey: bytes
    """The key with which `multiprocessing`'s proxies reach their manager."""
    initializer: bytes
    """The pickled initializer and its arguments; empty if there is none."""

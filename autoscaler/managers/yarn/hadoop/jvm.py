"""The Java virtual machine in the manager's process, and calls into it."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import jpype
import jpype.config

from autoscaler._util.text import one_line
from autoscaler.managers.yarn.hadoop.installation import Installation
from autoscaler.model.errors import AutoscalerError, Reason

Java: TypeAlias = Any
"""A Java object or class, as JPype wraps it."""
_Result = TypeVar("_Result")

_OPTIONS = (
    "-Xrs",  # Leaves SIGTERM, SIGINT and SIGHUP to the manager's own handlers.
    "-XX:TieredStopAtLevel=1",
    "-XX:-UsePerfData",
    "-XX:+DisplayVMOutputToStderr",
    "-Xms32m",
    f"-Dlog4j.configuration={Path(__file__).with_name('log4j.properties').absolute().as_uri()}",
)
_LONGEST_MESSAGE = 600


class HadoopError(Exception):
    """A Java exception, in a form that is safe to keep and to show."""

    def __init__(self, error: Java) -> None:
        self._kinds: set[str] = set()
        message = ""
        while error is not None:
            kind = error.getClass()
            message = message or str(error.getMessage() or "").strip() or str(kind.getSimpleName())
            while kind is not None:
                self._kinds.add(str(kind.getSimpleName()))
                kind = kind.getSuperclass()
            error = error.getCause()
        # Drop the server's stack from a remote error, and the wiki link from a network error.
        message = message.partition("\n\tat ")[0].partition("; For more details see")[0]
        super().__init__(one_line(message, _LONGEST_MESSAGE))

    def is_a(self, *kinds: str) -> bool:
        """Whether the exception or any of its causes is an instance of a class with one of these simple names."""
        return not self._kinds.isdisjoint(kinds)

    @property
    def is_network_fault(self) -> bool:
        return self.is_a("SocketException", "InterruptedIOException", "UnknownHostException", "EOFException")


def start(installation: Installation) -> None:
    """Starts the JVM unless it already runs, and checks that it can load YARN's client."""
    if jpype.isJVMStarted():
        return
    # Destroying the JVM at exit would hang while a call waits for a dead host.
    jpype.config.destroy_jvm = False
    chooses_collector = any(each.startswith("-XX:+Use") and each.endswith("GC") for each in installation.java_options)
    try:
        jpype.startJVM(
            *_OPTIONS,
            *(() if chooses_collector else ("-XX:+UseSerialGC",)),
            *installation.java_options,
            jvmpath=str(installation.jvm_library),
            classpath=list(installation.classpath),
            convertStrings=True,
            interrupt=False,
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise AutoscalerError(
            f"cannot start Java from {installation.jvm_library}: {error}; check JAVA_HOME and HADOOP_OPTS",
            Reason.UNSUPPORTED,
        ) from None
    try:
        hadoop("yarn.client.api.YarnClient")
    except (TypeError, jpype.JException) as error:
        raise AutoscalerError(
            f"cannot load YARN's client from what `yarn classpath` lists: {error}; check HADOOP_HOME and JAVA_HOME",
            Reason.UNSUPPORTED,
        ) from None


@cache
def java(name: str) -> Java:
    return jpype.JClass(f"java.{name}")


@cache
def hadoop(name: str) -> Java:
    return jpype.JClass(f"org.apache.hadoop.{name}")


def record(name: str) -> Java:
    """Returns a class from `org.apache.hadoop.yarn.api.records`."""
    return hadoop(f"yarn.api.records.{name}")


def implement(interface: Java, **methods: Callable[..., object]) -> Java:
    """Implements a Java interface with Python functions."""
    return jpype.JProxy(interface, dict=methods)


async def call(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Runs a blocking function on a daemon thread, so that it cannot delay exit.

    Java exceptions become `HadoopError`.
    """
    future: Future[_Result] = Future()

    def run() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            try:
                future.set_result(function(*arguments))
            except jpype.JException as error:
                # Converting calls into Java and can itself fail. The caller must get an answer either way.
                future.set_exception(HadoopError(error))
        except Exception as error:
            future.set_exception(error)
        finally:
            if jpype.isJVMStarted():
                java("lang.Thread").detach()

    threading.Thread(target=run, name="hadoop", daemon=True).start()
    return await asyncio.wrap_future(future)


def as_user(user: Java, function: Callable[[], _Result]) -> _Result:
    """Calls the function inside `UserGroupInformation.doAs`."""
    # The future carries any exception around Java's frames, which would wrap it.
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    action = java("security.PrivilegedAction")
    user.doAs(action @ implement(action, run=run))
    return future.result()

"""Runs a LocalBackend in its own process, and executes the pickled calls that `harness.Manager` sends."""

from __future__ import annotations

import asyncio
import logging
import os
import pkgutil
import resource
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from autoscaler.managers.backend import ContainerKey
from autoscaler.managers.local.backend import LocalBackend
from autoscaler.model.errors import AutoscalerError
from autoscaler.model.protocol import ContainerStatus, Node


class Relay:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._wrote: set[ContainerKey] = set()

    def _send(self, kind: str, value: object) -> None:
        with suppress(ConnectionError):  # The test is over.
            self._connection.send((kind, value))

    def container_changed(self, application_id: str, report: ContainerStatus) -> None:
        self._send("report", (ContainerKey(application_id, report.id), report))

    def node_changed(self, node: Node) -> None:
        self._send("node", node)

    def output_written(self, key: ContainerKey) -> None:
        if key not in self._wrote:
            self._wrote.add(key)
            self._send("output", key)


def inject_fault(method: str, calls: float) -> None:
    """Makes the next `calls` calls of a method, named as `MODULE:CLASS.METHOD` within the managers, raise."""
    owner_name, _, name = method.rpartition(".")
    owner = pkgutil.resolve_name(f"autoscaler.managers.{owner_name}")
    original = getattr(owner, name)

    def faulty(*arguments: object) -> object:
        nonlocal calls
        calls -= 1
        if calls >= 0:
            raise RuntimeError("injected fault")
        return original(*arguments)

    setattr(owner, name, faulty)


PROCESS_CALLS = {"setrlimit": resource.setrlimit, "inject_fault": inject_fault}


async def serve(connection: Connection) -> None:
    settings, run_dir, portable, user = connection.recv()
    if user is not None:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    # Ignore and block a signal, as `nohup` or a careless parent would. Workers must inherit neither state.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    backend = LocalBackend(settings, run_dir, portable=portable)
    try:
        connection.send(("result", backend.open(Relay(connection))))
    except AutoscalerError as error:
        connection.send(("error", error))
        return
    hung_up = asyncio.Event()

    def handle_call() -> None:
        try:
            name, arguments = connection.recv()
        except (EOFError, OSError):
            hung_up.set()
            return
        method: Any = PROCESS_CALLS.get(name) or getattr(backend, name)
        connection.send(("result", method(*arguments)))

    asyncio.get_running_loop().add_reader(connection.fileno(), handle_call)
    await hung_up.wait()
    backend.close()


if __name__ == "__main__":
    logging.basicConfig()
    asyncio.run(serve(Connection(int(sys.argv[1]))))

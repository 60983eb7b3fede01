"""A fake cluster kept in a folder, so that it outlives its manager. Each container is a file in the folder."""

import asyncio
import os
import threading
from pathlib import Path

from autoscaler.managers.cluster.driver import ApplicationSession, Driver, Output
from autoscaler.model.errors import InvalidInput
from autoscaler.model.protocol import ContainerExit, ManagerInfo, Node

VARIABLE = "STAND_IN_CLUSTER"
SITE_CUSTOMIZE = """
import importlib, sys, types
module = sys.modules["autoscaler.managers.yarn.driver"] = types.ModuleType("driver")
module.make_driver = lambda options: importlib.import_module("tests.api.stand_in_cluster").FolderDriver()
"""
MEMORY_MB = 1024**2


class FolderDriver(Driver):
    async def connect(self, nodes):
        folder = Path(os.environ[VARIABLE])
        # Imitate a JVM, which prints to stdout and has a non-daemon thread that would block the process's exit.
        os.write(1, b"log4j:WARN No appenders could be found\n")
        threading.Thread(target=threading.Event().wait).start()
        (folder / "manager").write_text(str(os.getpid()))
        while (folder / "slow").exists():
            await asyncio.sleep(0.01)
        if (folder / "broken").exists():
            raise InvalidInput("manager.queue: there is no queue 'nope'")
        nodes.put(Node("a", MEMORY_MB))
        return ManagerInfo("yarn", MEMORY_MB, cluster_host="127.0.0.1")

    async def attach(self, application):
        return FolderSession(Path(os.environ[VARIABLE]))

    async def close(self):
        pass


class FolderSession(ApplicationSession):
    def __init__(self, folder):
        self._folder = folder

    async def submit(self, handle, target):
        handle.runs("a", handle.request.memory_mb, str(handle.id))
        if handle.request.launch.command[0] in ("true", "false"):
            handle.ends(ContainerExit(int(handle.request.launch.command[0] == "false")))
        else:
            (self._folder / f"container-{handle.id}").touch()

    async def stop(self, handle, grace):
        (self._folder / f"container-{handle.id}").unlink(missing_ok=True)
        handle.ends(ContainerExit(143))

    async def finish(self, outcome):
        (self._folder / "outcome").write_text(outcome)

    async def read_output(self, handle, stderr, cursor, most):
        return Output(b"", cursor)

    async def retarget(self, handle, target):
        pass

    async def start_held(self, handle):
        pass

    async def remove(self, handle):
        pass

    async def close(self):
        pass

"""The toy cluster's driver. `ToyDriver` also plays the cluster's scheduler, which a real driver would call instead.

Only a parent can read a process's exit code, so a restarted manager replaces the containers that it finds.
"""

from __future__ import annotations

import asyncio
import os
import signal
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from autoscaler.backends import (
    ApplicationRecord,
    ApplicationSession,
    Capability,
    ContainerExit,
    ContainerHandle,
    Driver,
    ExitStatus,
    ManagerInfo,
    Node,
    Nodes,
    Outcome,
    Output,
    Target,
    command_line,
    environment,
)

_POLL_SECONDS = 0.02


@dataclass
class Job:
    """The toy cluster's record of one container."""

    handle: ContainerHandle
    target: Target
    stdout: Path
    stderr: Path
    node: str = ""
    process: subprocess.Popen[bytes] | None = None
    out_of_memory: bool = False

    def start(self, node: str) -> None:
        request = self.handle.request
        with self.stdout.open("wb") as stdout, self.stderr.open("wb") as stderr:
            self.process = subprocess.Popen(
                command_line(request, request.memory_mb),
                env=os.environ | environment(request, request.memory_mb, node),
                cwd=request.launch.cwd or None,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        self.node, pid = node, self.process.pid
        # The start time tells a later manager whether the pid has been reused.
        self.handle.note(pid=str(pid), started=str(psutil.Process(pid).create_time()))
        self.handle.runs(node, request.memory_mb, native_id=str(pid))

    def poll(self, process: subprocess.Popen[bytes]) -> None:
        """Reports the exit if there is one, and otherwise enforces the memory limit on the main process."""
        if (code := process.poll()) is not None:
            _signal_group(process.pid, signal.SIGKILL)
            code = code if code >= 0 else 128 - code
            status = ExitStatus.EXCEEDED_PHYSICAL_MEMORY if self.out_of_memory else code
            self.handle.ends(ContainerExit(status, raw_code=code, out_of_memory=self.out_of_memory))
            return
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(process.pid).memory_info().rss > self.handle.request.memory_mb << 20:
                self.out_of_memory = True
                _signal_group(process.pid, signal.SIGKILL)


class ToyDriver(Driver):
    def __init__(self, node_count: int, node_mb: int) -> None:
        self._nodes = [Node(f"toy-{number}", node_mb) for number in range(node_count)]
        self._node_mb = node_mb
        self._jobs: dict[ContainerHandle, Job] = {}
        self._cleanup = ExitStack()

    async def connect(self, nodes: Nodes) -> ManagerInfo:
        nodes.put_all(self._nodes)
        self._spool = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="toy-")))
        self._scheduler = asyncio.create_task(self._schedule())
        self._cleanup.callback(self._scheduler.cancel)
        capabilities = frozenset({Capability.CONSTRAINTS})
        return ManagerInfo("toy", self._node_mb, capabilities=capabilities, memory_enforcement="polling")

    async def attach(self, application: ApplicationRecord) -> ApplicationSession:
        for handle in list(application.handles.values()):
            if handle.submitted and handle.exit is None:
                with suppress(KeyError, psutil.NoSuchProcess):
                    process = psutil.Process(int(handle.notes["pid"]))
                    if str(process.create_time()) == handle.notes["started"]:
                        _signal_group(process.pid, signal.SIGKILL)
                handle.vanished("its manager restarted")
        return ToySession(self._jobs, self._spool / application.id)

    async def close(self) -> None:
        self._cleanup.close()

    async def _schedule(self) -> None:
        while True:
            for job in [job for job in self._jobs.values() if job.handle.exit is None]:
                try:
                    if job.process:
                        job.poll(job.process)
                    else:
                        self._place(job)
                except Exception as error:  # One container's error must not end the loop for the others.
                    job.handle.abort(error)
            await asyncio.sleep(_POLL_SECONDS)

    def _place(self, job: Job) -> None:
        free_mb = {node.id: node.memory_mb for node in self._nodes if job.target.allows(node.id)}
        for other in self._jobs.values():
            if other.node in free_mb and other.handle.exit is None:
                free_mb[other.node] -= other.handle.request.memory_mb
        fitting = [node for node, mb in free_mb.items() if mb >= job.handle.request.memory_mb]
        if not fitting:
            job.handle.waits("no node has enough free memory")
            return
        try:
            job.start(min(fitting, key=lambda node: node == job.target.disfavored))
        except OSError as error:
            job.handle.ends(ContainerExit(ExitStatus.INVALID, diagnostics=str(error)))


class ToySession(ApplicationSession):
    def __init__(self, jobs: dict[ContainerHandle, Job], prefix: Path) -> None:
        self._jobs = jobs
        self._prefix = prefix

    async def submit(self, handle: ContainerHandle, target: Target) -> None:
        stdout, stderr = (Path(f"{self._prefix}.{handle.id}.{stream}") for stream in ("out", "err"))
        self._jobs.setdefault(handle, Job(handle, target, stdout, stderr))

    async def retarget(self, handle: ContainerHandle, target: Target) -> None:
        self._jobs[handle].target = target

    async def stop(self, handle: ContainerHandle, grace: float) -> None:
        job = self._jobs.get(handle)
        if job and job.process:
            # The manager calls again with a grace of 0 when this one is over.
            _signal_group(job.process.pid, signal.SIGTERM if grace else signal.SIGKILL)
        else:
            handle.ends(ContainerExit(ExitStatus.ABORTED))

    async def read_output(self, handle: ContainerHandle, stderr: bool, cursor: str, most: int) -> Output:
        if not (job := self._jobs.get(handle)):
            return Output(b"", cursor)
        with (job.stderr if stderr else job.stdout).open("rb") as file:
            file.seek(max(int(cursor or 0), file.seek(0, os.SEEK_END) - most))
            return Output(file.read(most), str(file.tell()))

    async def remove(self, handle: ContainerHandle) -> None:
        if job := self._jobs.pop(handle, None):
            job.stdout.unlink(missing_ok=True)
            job.stderr.unlink(missing_ok=True)

    async def finish(self, outcome: Outcome) -> None:
        """The toy cluster keeps nothing of an application but its containers, which have been removed by now."""

    async def close(self) -> None:
        """A session has no resources of its own: the driver polls for all of them."""


def _signal_group(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group of zombies.
        os.killpg(pid, number)

"""Starts granted containers, watches them, and cleans up after each one exits."""

from __future__ import annotations

import asyncio
import errno
import itertools
import os
import resource
import signal
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

from autoscaler.managers import launch
from autoscaler.managers.backend import ContainerKey
from autoscaler.managers.local.container import Container
from autoscaler.managers.local.error_log import ErrorLog
from autoscaler.managers.local.host import Host
from autoscaler.managers.local.memory.limit import Limit
from autoscaler.managers.local.memory.watched_limit import Sampler
from autoscaler.managers.local.output import Output
from autoscaler.managers.local.ports import LOOPBACK, Ports
from autoscaler.managers.local.process.reaper import ChildExit, Reaper
from autoscaler.managers.local.process.spawn import spawn, start_error
from autoscaler.managers.logs.store import Logs
from autoscaler.managers.scheduler.scheduler import Grant
from autoscaler.model.protocol import ContainerExit, ContainerRequest, ExitStatus

_FAST_INTERVAL = 0.05  # For samples that decide whether a container grows or is killed.
_SLOW_INTERVAL = 0.25  # For a fixed size that the kernel enforces, where samples serve only to find the peak.
_RELEASE_DELAY = 0.05  # Removing a cgroup is put off this long, so that a replacement container starts first.
_FIRST_RECHECK, _LONGEST_RECHECK = 0.002, 0.25
_DESCRIPTORS_PER_CONTAINER = 5  # Two pipes, two log files and the OOM event descriptor.
_SPARE_DESCRIPTORS = 64  # For connections, and for files that are open only briefly.


class Started(NamedTuple):
    pid: int
    address: str


class Supervisor:
    """Owns the running containers. Calls `on_end` once for each, when its processes are gone and its output is read.

    After each sample of a container that may grow and is within its limit, it calls `on_peak` with the peak in MiB.
    """

    def __init__(
        self,
        host: Host,
        logs: Logs,
        on_output: Callable[[ContainerKey], asyncio.Future[None] | None],
        on_peak: Callable[[ContainerKey, int], None],
        on_end: Callable[[ContainerKey, ContainerExit], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._host = host
        self._logs = logs
        self._on_output = on_output
        self._on_peak = on_peak
        self._on_end = on_end
        self._ports = Ports()
        self._serials = itertools.count(1)
        self._containers: dict[ContainerKey, Container] = {}
        self._main_pids: dict[int, ContainerKey] = {}
        self._exited: dict[ContainerKey, Container] = {}
        self._unreleased_limits: list[Limit] = []
        self._recheck_timer: asyncio.TimerHandle | None = None
        self._release_timer: asyncio.TimerHandle | None = None
        self._errors = ErrorLog("the local manager")
        self._may_have_missed_processes = False
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("AUTOSCALER_")}
        self._environment = {"PYTHONUNBUFFERED": "1", **inherited}
        self._fast_sampler = Sampler(_FAST_INTERVAL, None if host.enforcement.by_kernel else self._refresh_processes)
        self._slow_sampler = Sampler(_SLOW_INTERVAL, prepare=None)
        self._reaper = Reaper(self._on_exits, host.portable)

    def start(self, grant: Grant, request: ContainerRequest, cwd: str, limit_mb: int) -> Started:
        """Starts the container's main process, or raises and leaves nothing behind.

        The expected errors are CannotStart and ResourceExhausted.
        """
        command = launch.command_line(request, grant.memory_mb)
        try:
            self._check_descriptors()
            self._host.ensure_guard()
            port = self._ports.take(grant.key) if request.launch.needs_port else 0
            container = self._launch(grant, request, command, port, cwd, limit_mb)
        except Exception as error:
            self._ports.release(grant.key)
            if isinstance(error, OSError | ValueError):
                raise start_error(error, command) from None
            raise
        self._containers[grant.key] = container
        self._main_pids[container.pid] = grant.key
        if request.launch.growth_cap_mb:
            self._fast_sampler.add(container.serial, partial(self._sample_growing, grant.key, container))
        else:
            is_slow = self._host.enforcement.by_kernel and not (
                container.temporary and container.temporary.needs_samples
            )
            sampler = self._slow_sampler if is_slow else self._fast_sampler
            sampler.add(container.serial, container.sample)
        self._reaper.expect_child()
        return Started(container.pid, f"{LOOPBACK}:{port}" if port else "")

    def stop(self, key: ContainerKey, status: ExitStatus, grace: float) -> None:
        if container := self._containers.get(key):
            container.stop(status, grace)

    def set_limit(self, key: ContainerKey, limit_mb: int) -> None:
        if container := self._containers.get(key):
            container.limit.resize(limit_mb)

    def close(self) -> None:
        self._reaper.close()
        self._fast_sampler.close()
        self._slow_sampler.close()
        for container in self._containers.values():
            container.stop(ExitStatus.KILLED_BY_MANAGER, grace=0)
            container.close()
            self._unreleased_limits.append(container.limit)
        for container in self._exited.values():
            if container.temporary:
                container.temporary.wait()  # Closing the host removes what is left, and two removals would interfere.
        for timer in (self._recheck_timer, self._release_timer):
            if timer:
                timer.cancel()
        for limit in self._unreleased_limits:
            self._release(limit)
        self._logs.close()
        self._host.close(containers_remain=bool(self._containers) or self._may_have_missed_processes)

    def _check_descriptors(self) -> None:
        """Refuses a launch that would leave running containers too few descriptors for their logs and cleanup."""
        needed = (len(self._containers) + 1) * _DESCRIPTORS_PER_CONTAINER + len(self._unreleased_limits)
        if 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] < needed + _SPARE_DESCRIPTORS:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    def _launch(
        self, grant: Grant, request: ContainerRequest, command: list[str], port: int, cwd: str, limit_mb: int
    ) -> Container:
        serial, processes = next(self._serials), self._host.processes
        environment = {
            **self._environment,
            **launch.environment(request, grant.memory_mb, grant.node, port),
            self._host.tags.variable: str(serial),
        }
        name = f"{request.worker}.{request.attempt}"
        errors = ErrorLog(f"container {request.id} ({name})")
        with ExitStack() as always, ExitStack() as on_failure:
            temporary = self._host.temporary_folders.make(environment) if request.launch.private_tmp else None
            if temporary:
                on_failure.callback(temporary.remove)
                environment |= temporary.variables
            limit = self._host.enforcement.limit(serial, limit_mb)
            on_failure.callback(self._release_now_or_later, limit)
            outputs, writers = [], []
            for stderr in (False, True):
                reader, writer = os.pipe()
                always.callback(os.close, writer)
                writers.append(writer)
                outputs.append(Output(reader, partial(self._write_log, grant.key, name, errors, stderr)))
                on_failure.callback(outputs[-1].close)
            with processes.starting(serial):
                main = spawn(
                    command,
                    environment,
                    cwd,
                    (writers[0], writers[1]),
                    limit.join_file,
                    unshare_memory=bool(temporary and temporary.has_own_shm),
                )
                on_failure.callback(_kill_and_reap, main)
            container = Container(
                serial,
                command,
                cwd,
                main,
                limit,
                (outputs[0], outputs[1]),
                processes,
                errors,
                request.launch,
                temporary,
            )
            on_failure.callback(self._logs.end, grant.key)
            on_failure.callback(container.close)
            processes.started(serial, main.pid)
            on_failure.pop_all()
        return container

    def _sample_growing(self, key: ContainerKey, container: Container) -> None:
        container.sample()
        if not container.limit.oom_reason:
            with container.errors.catching("growing it"):
                self._on_peak(key, container.limit.peak_mb)

    def _write_log(
        self, key: ContainerKey, name: str, errors: ErrorLog, stderr: bool, data: bytes
    ) -> asyncio.Future[None] | None:
        with errors.catching("writing its log"):
            self._logs.write(key, name, stderr, data)
            return self._on_output(key)
        return None

    def _on_exits(self, child_exits: list[ChildExit]) -> None:
        for child_exit in child_exits:
            with self._errors.catching("recording a child's exit"):
                self._host.reaped(child_exit.pid)
            if key := self._main_pids.pop(child_exit.pid, None):
                self._exited[key] = self._containers[key]
                self._exited[key].main_exited(child_exit)
        self._clean_up_exited(_FIRST_RECHECK)

    def _clean_up_exited(self, recheck: float) -> None:
        """Ends each exited container that has no process left, and looks at the others again in `recheck` seconds."""
        if self._recheck_timer:
            self._recheck_timer.cancel()
        try:
            if self._exited and self._refresh_processes():
                for key, container in list(self._exited.items()):
                    if container.kill_remaining() and container.remove_temporary_folder():
                        self._end(key, container)
        finally:
            # Only the manager's own children signal their exit, so other processes must be polled.
            if self._exited:
                # Not `backoff_delay`: importing tenacity would add a tenth to the manager's start-up time.
                longer = min(2 * recheck, _LONGEST_RECHECK)
                self._recheck_timer = self._loop.call_later(recheck, self._clean_up_exited, longer)

    def _refresh_processes(self) -> bool:
        """Looks for processes that containers have left behind. Returns False if cleanup must wait for a retry."""
        try:
            self._host.processes.refresh()
        except OSError:  # The manager is out of descriptors.
            return False
        except Exception as error:
            self._errors.report("looking for processes", error)
            self._may_have_missed_processes = True
        return True

    def _end(self, key: ContainerKey, container: Container) -> None:
        del self._exited[key], self._containers[key]
        if container.kill_failures:
            self._may_have_missed_processes = True
        self._fast_sampler.remove(container.serial)
        self._slow_sampler.remove(container.serial)
        with container.errors.catching("forgetting its processes"):
            self._host.processes.forget(container.serial)
        with container.errors.catching("closing its pipes"):
            container.close()
        with container.errors.catching("closing its log"):
            self._logs.end(key)
        self._ports.release(key)
        self._release_later(container.limit)
        self._on_end(key, container.exit())

    def _release_now_or_later(self, limit: Limit) -> None:
        if not self._release(limit):
            self._release_later(limit)

    def _release_later(self, limit: Limit) -> None:
        self._unreleased_limits.append(limit)
        if self._release_timer is None:
            self._release_timer = self._loop.call_later(_RELEASE_DELAY, self._release_limits)

    def _release_limits(self) -> None:
        self._unreleased_limits = [limit for limit in self._unreleased_limits if not self._release(limit)]
        self._release_timer = self._loop.call_later(1, self._release_limits) if self._unreleased_limits else None

    def _release(self, limit: Limit) -> bool:
        """Returns False if the limit must be released again later. After an error, closing the host removes it."""
        with self._errors.catching("releasing a memory limit"):
            return limit.release()
        return True


def _kill_and_reap(main: subprocess.Popen[bytes]) -> None:
    """Ends a main process whose launch failed after it had started."""
    with suppress(OSError):
        os.killpg(main.pid, signal.SIGKILL)
        main.wait()

"""Makes this process fit to run containers, and leaves the machine as it was found."""

from __future__ import annotations

import logging
import os
import resource
from contextlib import ExitStack, suppress
from pathlib import Path

from autoscaler.managers.local import sweep
from autoscaler.managers.local.memory import cgroup_tree
from autoscaler.managers.local.memory.enforcement import by_cgroup, watching
from autoscaler.managers.local.orphans import Guard, OrphanFile, Orphans
from autoscaler.managers.local.process.linux import LinuxProcesses, adopt_orphans
from autoscaler.managers.local.process.portable import PortableProcesses
from autoscaler.managers.local.process.processes import Processes
from autoscaler.managers.local.process.reaper import reap
from autoscaler.managers.local.process.spawn import stop_passing_on_signal_state
from autoscaler.managers.local.process.tags import ProcessTags

logger = logging.getLogger(__name__)

# Workers inherit the limit, and some programs loop over every possible descriptor. macOS allows the second.
_DESCRIPTOR_LIMITS = (65_536, 10_240)


class Host:
    def __init__(self, run_dir: Path, memory_enforcement: str, portable: bool) -> None:
        _raise_descriptor_limit()
        stop_passing_on_signal_state()
        sweep.sweep_predecessors(run_dir)
        own = None if memory_enforcement == "watch" else cgroup_tree.own_cgroup()
        with ExitStack() as undo:
            # The record and the guard come first, so that nothing exists that they do not cover.
            self._record = OrphanFile(run_dir, cgroup_tree.home_of(own) if own else None)
            undo.callback(self._record.discard)
            self._guard: Guard | None = Guard(self._record)
            undo.callback(self._dismiss_guard)
            self.marks = ProcessTags(self._record.token)
            self.portable = portable or not adopt_orphans(True)
            self.processes: Processes = (
                PortableProcesses(self.marks, self._record) if self.portable else LinuxProcesses(self.marks)
            )
            undo.callback(self.processes.close)
            self.enforcement = watching(self.processes)
            if memory_enforcement != "watch":
                movable = {os.getpid(), os.getppid(), self._guard.pid}
                version, required = own.version if own else 0, memory_enforcement == "cgroup"
                self.enforcement = by_cgroup(self._record.cgroup, version, movable, required) or self.enforcement
            self._undo = undo.pop_all()

    def reaped(self, pid: int) -> None:
        self.processes.reaped(pid)
        if self._guard and self._guard.pid == pid:
            self._guard.reaped()
            self._guard = None
            try:
                self.ensure_guard()
            except OSError as error:
                logger.warning("the guard process died, and cannot be replaced yet: %s", error)

    def ensure_guard(self) -> None:
        if self._guard is None:
            self._guard = Guard(self._record)
            self.processes.exempt(self._guard.pid)

    def close(self, containers_remain: bool) -> None:
        remains = Orphans.read(self._record.descriptor)
        # A scan can have missed a process; adoption cannot.
        if containers_remain or self.portable:
            sweep.end_processes(remains)
        sweep.remove_cgroups(remains)
        self._undo.close()
        reap()

    def _dismiss_guard(self) -> None:
        if self._guard:
            self._guard.dismiss()


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _DESCRIPTOR_LIMITS:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            if soft != resource.RLIM_INFINITY and soft < allowed:
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return

"""Prepares the manager's process to run containers, and undoes its changes to the machine on closing."""

from __future__ import annotations

import logging
import os
import resource
from contextlib import ExitStack, suppress
from pathlib import Path

from autoscaler.managers.local import sweep
from autoscaler.managers.local.memory.enforcement import EnforcementChoice
from autoscaler.managers.local.memory.systemd_scope import Scope
from autoscaler.managers.local.orphans import Guard, OrphanFile, Orphans
from autoscaler.managers.local.process.linux import LinuxProcesses, set_subreaper
from autoscaler.managers.local.process.portable import PortableProcesses
from autoscaler.managers.local.process.processes import Processes
from autoscaler.managers.local.process.reaper import reap
from autoscaler.managers.local.process.spawn import reset_inherited_signals
from autoscaler.managers.local.process.tags import ProcessTags
from autoscaler.managers.local.temporary.folders import TemporaryFolders, remove_folders

logger = logging.getLogger(__name__)

# Soft limits on open files, tried in order; macOS allows only the second. They are no higher because workers inherit
# the limit, and some programs loop over every possible descriptor.
_DESCRIPTOR_LIMITS = (65_536, 10_240)


class Host:
    """What all containers share: process tracking, memory enforcement, the orphan file and the guard."""

    def __init__(self, run_dir: Path, memory_enforcement: str, portable: bool) -> None:
        _raise_descriptor_limit()
        reset_inherited_signals()
        sweep.sweep_predecessors(run_dir)
        with ExitStack() as undo:
            self._scope = Scope()
            undo.callback(self._scope.close)
            choice = EnforcementChoice(memory_enforcement, self._scope)
            # The orphan file and the guard come next, so that a crash at any later point is cleaned up.
            self._orphan_file = OrphanFile(run_dir, choice.home)
            undo.callback(self._orphan_file.discard)
            self._guard: Guard | None = Guard(self._orphan_file)
            undo.callback(self._stop_guard)
            self.tags = ProcessTags(self._orphan_file.token)
            self.temporary_folders = TemporaryFolders(
                self._orphan_file.token, run_dir, self._orphan_file.add_temporary_parent
            )
            self.portable = portable or not set_subreaper(True)
            self.processes: Processes = (
                PortableProcesses(self.tags, self._orphan_file) if self.portable else LinuxProcesses(self.tags)
            )
            undo.callback(self.processes.close)
            movable = {os.getpid(), os.getppid(), self._guard.pid}
            self.enforcement = choice.set_up(self._orphan_file.cgroup, movable, self.processes)
            self._undo = undo.pop_all()

    def reaped(self, pid: int) -> None:
        """Records that a child was reaped. If it was the guard, starts another."""
        self.processes.reaped(pid)
        self._scope.reaped(pid)
        if self._guard and self._guard.pid == pid:
            self._guard.reaped()
            self._guard = None
            try:
                self.ensure_guard()
            except OSError as error:
                logger.warning("the guard process died, and cannot be replaced yet: %s", error)

    def ensure_guard(self) -> None:
        if self._guard is None:
            self._guard = Guard(self._orphan_file)
            self.processes.ignore(self._guard.pid)

    def close(self, containers_remain: bool) -> None:
        orphans = Orphans.read(self._orphan_file.descriptor)
        # Portable tracking can have missed a process between scans; a subreaper cannot.
        if containers_remain or self.portable:
            sweep.end_processes(orphans)
        remove_folders(orphans.token, orphans.temporary_parents)
        sweep.remove_cgroups(orphans)
        self._undo.close()
        reap()

    def _stop_guard(self) -> None:
        if self._guard:
            self._guard.stop()


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _DESCRIPTOR_LIMITS:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            if soft != resource.RLIM_INFINITY and soft < allowed:
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return

"""Chooses how memory limits are enforced."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Set
from dataclasses import dataclass
from pathlib import Path

from autoscaler.managers.local.memory import cgroup_tree
from autoscaler.managers.local.memory.cgroup_limit import CgroupV1Limit, CgroupV2Limit
from autoscaler.managers.local.memory.limit import Limit
from autoscaler.managers.local.memory.systemd_scope import Scope
from autoscaler.managers.local.memory.watched_limit import WatchedLimit
from autoscaler.managers.local.process.processes import Processes
from autoscaler.model.errors import AutoscalerError, Reason

_TRIAL_LIMIT_MB = 64


@dataclass(frozen=True, slots=True)
class Enforcement:
    name: str
    limit: Callable[[int, int], Limit]
    """Makes a limit, given a container's serial number and its size in MiB."""
    by_kernel: bool
    note: str = ""
    """Why this is not the enforcement that was preferred, in one line."""


def watch_enforcement(processes: Processes, note: str = "") -> Enforcement:
    return Enforcement("watch", lambda serial, mb: WatchedLimit(processes, serial, mb), by_kernel=False, note=note)


class EnforcementChoice:
    """Applies the `memory_enforcement` setting in two steps, so that the cgroup is recorded before it is made.

    The first step finds `home`, the cgroup below which to make it. That may move this process into `scope`.
    """

    def __init__(self, setting: str, scope: Scope) -> None:
        self._setting = setting
        self._scope = scope
        self._version = 0
        self._problem = "this system has no memory cgroups"
        self.home: Path | None = None
        if setting != "watch" and (own := cgroup_tree.own_cgroup()):
            try:
                if os.statvfs(own.folder).f_flag & os.ST_RDONLY:
                    raise OSError(f"{own.mount} is read-only")
                self._version, self.home = own.version, cgroup_tree.original_cgroup(scope.enter_if_needed(own))
            except OSError as error:
                self._problem = cgroup_tree.describe(error)

    def set_up(self, folder: Path | None, movable: Set[int], processes: Processes) -> Enforcement:
        """Makes the cgroup `folder`, which is below `home`. On failure, falls back to watching if that is allowed."""
        if self._setting == "watch":
            return watch_enforcement(processes)
        problem = self._problem
        if folder:
            try:
                return _cgroup_enforcement(folder, self._version, movable | self._scope.relay_pids)
            except OSError as error:
                cgroup_tree.tear_down(folder)
                problem = cgroup_tree.describe(error)
        if self._setting == "cgroup":
            raise AutoscalerError(
                f'memory_enforcement is "cgroup", but no cgroup can be made ({problem}); set it to "auto", '
                "or run under `systemd-run --user --scope -p Delegate=yes`",
                Reason.UNSUPPORTED,
            )
        return watch_enforcement(processes, f"no cgroup can be made: {problem}")


def _cgroup_enforcement(folder: Path, version: int, movable: Set[int]) -> Enforcement:
    kind = CgroupV2Limit if version == 2 else CgroupV1Limit
    enforcement = Enforcement(f"cgroup v{version}", lambda serial, mb: kind(f"{folder}/{serial}", mb), by_kernel=True)
    cgroup_tree.build(folder, version, movable)
    _check_joinable(enforcement.limit(0, _TRIAL_LIMIT_MB))
    return enforcement


def _check_joinable(limit: Limit) -> None:
    """Raises OSError unless a process can join the cgroup, which permission to create it does not guarantee."""
    try:
        join = ["/bin/sh", "-c", 'echo 0 >"$0"', str(limit.join_file)]
        if subprocess.run(join, stdin=subprocess.DEVNULL, capture_output=True).returncode:
            raise OSError(f"a process cannot join {limit.join_file}")
        limit.sample()
    finally:
        limit.release()

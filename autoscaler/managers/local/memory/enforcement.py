"""Chooses how memory limits are enforced."""

from __future__ import annotations

import logging
import subprocess
from collections.abc import Callable, Set
from dataclasses import dataclass
from pathlib import Path

from autoscaler.managers.local.memory import cgroup_tree
from autoscaler.managers.local.memory.cgroup_limit import CgroupV1Limit, CgroupV2Limit
from autoscaler.managers.local.memory.limit import Limit
from autoscaler.managers.local.memory.watched_limit import WatchedLimit
from autoscaler.managers.local.process.processes import Processes
from autoscaler.model.errors import AutoscalerError, Reason

logger = logging.getLogger(__name__)

_TRIAL_LIMIT_MB = 64


@dataclass(frozen=True, slots=True)
class Enforcement:
    name: str
    limit: Callable[[int, int], Limit]
    """Makes a limit, given a container's serial number and its size in MiB."""
    by_kernel: bool


def watch_enforcement(processes: Processes) -> Enforcement:
    return Enforcement("watch", lambda serial, mb: WatchedLimit(processes, serial, mb), by_kernel=False)


def cgroup_enforcement(folder: Path | None, version: int, movable: Set[int], required: bool) -> Enforcement | None:
    """Sets up enforcement by cgroups under `folder`. On failure, returns None, or raises if it is `required`."""
    problem = "this system has no memory cgroups"
    if folder:
        kind = CgroupV2Limit if version == 2 else CgroupV1Limit
        enforcement = Enforcement(
            f"cgroup v{version}", lambda serial, mb: kind(f"{folder}/{serial}", mb), by_kernel=True
        )
        try:
            cgroup_tree.build(folder, version, movable)
            _check_joinable(enforcement.limit(0, _TRIAL_LIMIT_MB))
        except OSError as error:
            cgroup_tree.tear_down(folder)
            problem = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        else:
            return enforcement
    if required:
        raise AutoscalerError(
            f'memory_enforcement is "cgroup", but no cgroup can be made ({problem}); set it to "auto", '
            "or run under `systemd-run --user --scope -p Delegate=yes`",
            Reason.UNSUPPORTED,
        )
    logger.info("watching resident memory, since no cgroup can be made (%s)", problem)
    return None


def _check_joinable(limit: Limit) -> None:
    """Raises OSError unless a process can join the cgroup, which permission to create it does not guarantee."""
    try:
        join = ["/bin/sh", "-c", 'echo 0 >"$0"', str(limit.join_file)]
        if subprocess.run(join, stdin=subprocess.DEVNULL, capture_output=True).returncode:
            raise OSError(f"a process cannot join {limit.join_file}")
        limit.sample()
    finally:
        limit.release()

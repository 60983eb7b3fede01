"""Kills the processes and removes the cgroups that a manager left behind.

A manager's guard runs `python -m autoscaler.managers.local.sweep FD`, where FD is the open orphan file. Keep this
module's path, that command line and the file's format: after an upgrade in place, the guard of an older manager that is
still running starts this version.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from autoscaler.managers.local.memory import cgroup_tree
from autoscaler.managers.local.orphans import Orphans
from autoscaler.managers.local.process.portable import is_alive
from autoscaler.managers.local.process.tags import ProcessTags
from autoscaler.managers.local.temporary.folders import remove_folders
from autoscaler.model.errors import AutoscalerError, Reason
from autoscaler.rpc.manager_process import ORPHAN_SUFFIX
from autoscaler.rpc.process_records import open_records

TIMEOUT = 30.0


def sweep_predecessors(run_dir: Path, timeout: float = TIMEOUT) -> None:
    """Cleans up after every earlier manager of the folder, even if its orphan file has been deleted."""
    for path in run_dir.glob(f"*{ORPHAN_SUFFIX}"):
        sweep_file(path, timeout)
    sweep_recorded(run_dir, timeout)


def sweep_recorded(run_dir: Path, timeout: float = TIMEOUT) -> None:
    """Cleans up after the folder's dead managers that left a record. It is safe while another manager runs there."""
    for record in open_records("manager", run_dir, live=False):
        sweep_file(Path(record.name), timeout)


def sweep_file(path: Path, timeout: float) -> None:
    """Cleans up after the dead manager of an orphan file, and deletes it. Another process may be doing the same."""
    try:
        with path.open("rb") as file:
            orphans = Orphans.read(file.fileno())
    except FileNotFoundError:
        return
    if orphans.original:
        sweep_file(Path(orphans.original), timeout)
    end_processes(orphans, timeout)
    # The guard is killed after the workers, so that it finishes the sweep if this process dies first.
    _kill_until_gone(orphans.guards, list, timeout)
    remove_cgroups(orphans)
    remove_folders(orphans.token, orphans.temporary_parents)
    path.unlink(missing_ok=True)


def end_processes(orphans: Orphans, timeout: float = TIMEOUT) -> None:
    if orphans.token:
        search = _Search(orphans)
        _kill_until_gone(orphans.processes, search.run, timeout)


def remove_cgroups(orphans: Orphans) -> None:
    if orphans.token and orphans.cgroup:
        cgroup_tree.tear_down(Path(orphans.cgroup))


def _kill_until_gone(known: list[psutil.Process], search: Callable[[], list[psutil.Process]], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    pause = 0.001
    targets = set(known)
    # One more search follows the last exit, to find any process that was forked just before it.
    while targets := {process for process in targets if is_alive(process)} | set(search()):
        if time.monotonic() > deadline:
            pids = ", ".join(str(pid) for pid in sorted(process.pid for process in targets)[:10])
            raise AutoscalerError(
                f"workers of an earlier manager did not end within {timeout:g} s of SIGKILL (pid {pids}); "
                "end them and try again",
                Reason.UNAVAILABLE,
            )
        for process in targets:
            with suppress(psutil.Error):
                process.kill()  # psutil checks that the pid has not been reused.
        time.sleep(pause)
        pause = min(2 * pause, 0.1)


class _Search:
    """Finds the processes that are tagged, recorded or in the cgroup, with their descendants and sessions."""

    def __init__(self, orphans: Orphans) -> None:
        self._orphans = orphans
        self._tags = ProcessTags(orphans.token)

    def run(self) -> list[psutil.Process]:
        # Each process's identity is captured before its tags are read, so that a reused pid is never killed.
        table: dict[int, tuple[psutil.Process, int, int]] = {}
        for pid in set(psutil.pids()) - {0, os.getpid()}:
            with suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                table[pid] = (process, process.ppid(), os.getsid(pid))
        ours = {process.pid for process in self._orphans.processes if process.is_running()}
        ours |= {pid for pid in table if self._tags.serial_from_environment(pid) is not None}
        if self._orphans.cgroup:
            ours.update(cgroup_tree.members(self._orphans.cgroup))
        # The rlimit tag does not implicate a session: a new child has the tag while still in the manager's session.
        sessions = {table[pid][2] for pid in ours if pid in table} - {0, os.getsid(0)}
        ours |= {pid for pid in table if table[pid][2] in sessions or self._tags.serial_from_rlimit(pid) is not None}
        while children := {pid for pid, (_, parent, _) in table.items() if parent in ours} - ours:
            ours |= children
        return [table[pid][0] for pid in ours if pid in table and is_alive(table[pid][0])]


if __name__ == "__main__":
    orphans = Orphans.read(int(sys.argv[1]))
    end_processes(orphans)
    remove_cgroups(orphans)
    remove_folders(orphans.token, orphans.temporary_parents)

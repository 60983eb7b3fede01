"""The orphan file and the guard, which together let a dead manager's processes be found and killed.

The file has one JSON list per line. The guard holds it open, so it stays readable if its folder is deleted.
"""

from __future__ import annotations

import json
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from autoscaler.rpc.manager_process import ORPHAN_SUFFIX

_SPARE_LINES = 1000
# The manager never writes to the guard's stdin, so `read` returns only when the manager exits, for any reason.
_SCRIPT = 'trap "" HUP INT TERM; read -r nothing; exec "$@"'


@dataclass
class Orphans:
    """The contents of an orphan file, without the processes that have since exited."""

    token: str = ""
    cgroup: str = ""
    guards: list[psutil.Process] = field(default_factory=list)
    processes: list[psutil.Process] = field(default_factory=list)
    temporary_parents: list[str] = field(default_factory=list)
    """The folders in which the manager has made temporary folders."""
    original: str = ""
    """If this is the copy in a manager's record, the path of the orphan file, which may have later lines."""

    @classmethod
    def read(cls, descriptor: int) -> Orphans:
        orphans = cls()
        for line in os.pread(descriptor, os.fstat(descriptor).st_size, 0).splitlines():
            with suppress(ValueError, psutil.Error):  # A torn line, or a process that has gone.
                match json.loads(line):
                    case ["manager", str(token), str(cgroup)]:
                        orphans.token, orphans.cgroup = token, cgroup
                    case ["original", str(path)]:
                        orphans.original = path
                    case ["tmp", str(parent)]:
                        orphans.temporary_parents.append(parent)
                    case [str(kind), int(pid), float(created)]:
                        if (process := psutil.Process(pid)).create_time() == created:
                            (orphans.guards if kind == "guard" else orphans.processes).append(process)
        return orphans


class OrphanFile:
    """Records this manager's token, cgroup and processes, for its guard and its successor to read."""

    def __init__(self, run_dir: Path, cgroup_home: Path | None) -> None:
        self.token = secrets.token_hex(8)
        self.cgroup = cgroup_home / f"autoscaler-{self.token}" if cgroup_home else None
        self._path = run_dir / f"{self.token}{ORPHAN_SUFFIX}"
        self._header = _line("manager", self.token, str(self.cgroup or ""))
        self._guard = b""
        self._temporary_parents: set[str] = set()
        self._lines = 0
        self.descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        os.write(self.descriptor, self._header)

    def add_guard(self, process: psutil.Process) -> None:
        self._guard = _line("guard", process.pid, process.create_time())
        self._append(self._guard)

    def add_process(self, process: psutil.Process) -> None:
        self._append(_line("process", process.pid, process.create_time()))

    def add_temporary_parent(self, parent: str) -> None:
        if parent not in self._temporary_parents:
            self._temporary_parents.add(parent)
            self._append(_line("tmp", parent))

    def compact(self, count: int, processes: Iterable[psutil.Process]) -> None:
        """Rewrites the file with only these `count` processes, if enough of its lines are stale."""
        if self._lines > 2 * count + _SPARE_LINES:
            os.ftruncate(self.descriptor, len(self._header))
            self._lines = 0
            self._append(self._guard + b"".join(_line("tmp", parent) for parent in self._temporary_parents))
            for process in processes:
                self.add_process(process)

    def discard(self) -> None:
        os.close(self.descriptor)
        self._path.unlink(missing_ok=True)

    def _append(self, line: bytes) -> None:
        self._lines += 1
        with suppress(OSError):  # If the disk is full, the processes can still be found by their tags.
            os.write(self.descriptor, line)


class Guard:
    """A sleeping shell that runs the sweep as soon as the manager dies without closing."""

    def __init__(self, orphan_file: OrphanFile) -> None:
        sweep = [sys.executable, "-m", "autoscaler.managers.local.sweep", str(orphan_file.descriptor)]
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "autoscaler-guard", *sweep],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[orphan_file.descriptor],
            cwd="/",
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,
        )
        self.pid = self._process.pid
        orphan_file.add_guard(psutil.Process(self.pid))

    def reaped(self) -> None:
        """Closes the guard after the reaper has collected it, without signalling its pid again."""
        self._process.returncode = -signal.SIGKILL
        self.stop()

    def stop(self) -> None:
        with self._process:
            self._process.kill()


def _line(*values: object) -> bytes:
    return json.dumps(values).encode() + b"\n"

"""A sleeping shell that sweeps up at once if the manager dies without closing."""

from __future__ import annotations

import os
import signal
import subprocess
import sys

import psutil

from autoscaler.managers.local.orphans.record import OrphanFile

# Nothing is ever written to its input, which ends when the manager does, however that happens.
_SCRIPT = 'trap "" HUP INT TERM; read -r nothing; exec "$@"'


class Guard:
    def __init__(self, record: OrphanFile) -> None:
        sweep = [sys.executable, "-m", "autoscaler.managers.local.sweep", str(record.descriptor)]
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "autoscaler-guard", *sweep],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[record.descriptor],
            cwd="/",
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,
        )
        self.pid = self._process.pid
        record.add_guard(psutil.Process(self.pid))

    def reaped(self) -> None:
        self._process.returncode = -signal.SIGKILL
        self.dismiss()

    def dismiss(self) -> None:
        with self._process:
            self._process.kill()

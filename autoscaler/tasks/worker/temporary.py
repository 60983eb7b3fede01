"""Gives each of a worker's commands a temporary folder, and removes the shared memory that a failed one leaves."""

from __future__ import annotations

import fcntl
import itertools
import os
import signal
import sys
from contextlib import suppress

from autoscaler._util import temporary
from autoscaler.managers.local.memory.kernel_files import with_descendants
from autoscaler.managers.local.temporary.shared_memory import SHM, SharedMemoryWatch, remove_claimed

_VARIABLES = tuple(map(str.encode, temporary.VARIABLES))
_FIRST_PAUSE_MS, _LONGEST_PAUSE_MS = 1, 256


class CommandFolders:
    """Serves one command at a time: call `begin`, then `look` whenever the worker wakes, and then `end`.

    `container_folder` is one that the manager removes even if this worker is killed, or "" if there is none.
    """

    def __init__(self, container_folder: str) -> None:
        self._container_folder = container_folder
        self._numbers = itertools.count(1)
        self._folder = ""
        self._names = _VARIABLES
        if temporary.JOBLIB_VARIABLE not in os.environ:
            self._names += (temporary.JOBLIB_VARIABLE.encode(),)
        self._has_jvm_options = temporary.JVM_VARIABLE in os.environ
        self._watch = SharedMemoryWatch()
        self.pause_ms = _LONGEST_PAUSE_MS
        """How long the worker may sleep before the next `look`."""
        if sys.platform == "linux":
            with suppress(OSError):  # A signal wakes the worker for each new file, before the command can be killed.
                signal.signal(signal.SIGIO, self._hurry)
                fcntl.fcntl(os.open(SHM, os.O_RDONLY), fcntl.F_NOTIFY, fcntl.DN_CREATE | fcntl.DN_MULTISHOT)

    def begin(self, program: bytes) -> dict[bytes, bytes]:
        """Makes the folder, and returns the variables that name it. Where none can be made, a command does without."""
        self._folder = self._make()
        if not self._folder:
            return {}
        self._watch.begin(self._container_folder or self._folder)
        variables = dict.fromkeys(self._names, os.fsencode(self._folder))
        # A JVM announces this variable on stderr, so it is not forced on every script that might start one.
        if self._has_jvm_options or program == b"java" or program.endswith(b"/java"):
            variables[temporary.JVM_VARIABLE.encode()] = os.fsencode(temporary.jvm_options(self._folder, os.environ))
        return variables

    def look(self) -> None:
        if self._folder:
            self._watch.look(lambda: with_descendants([os.getpid()]))
        self.pause_ms = min(2 * self.pause_ms, _LONGEST_PAUSE_MS)

    def end(self, *, succeeded: bool) -> None:
        if not self._folder:
            return
        if succeeded:
            self._watch.release()
        else:
            remove_claimed(self._container_folder or self._folder)
        temporary.remove_tree(self._folder)
        self._folder = ""

    def _hurry(self, number: int, frame: object) -> None:
        self.pause_ms = _FIRST_PAUSE_MS

    def _make(self) -> str:
        if self._container_folder:
            folder = f"{self._container_folder}/{next(self._numbers)}"
            with suppress(OSError):
                try:
                    os.mkdir(folder, 0o700)
                except FileNotFoundError:  # A cleaner of temporary files has taken the container's folder.
                    os.mkdir(os.path.realpath(self._container_folder), 0o700)
                    os.mkdir(folder, 0o700)
                return folder
        for parent in (os.environ.get("TMPDIR") or "/tmp", "/tmp"):
            with suppress(OSError):
                os.mkdir(folder := os.path.abspath(f"{parent}/tmp{os.urandom(5).hex()}"), 0o700)
                return folder
        return ""

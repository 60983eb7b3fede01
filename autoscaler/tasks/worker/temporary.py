"""Gives each of a worker's commands a temporary folder, and removes the shared memory that a failed one leaves."""

from __future__ import annotations

import fcntl
import itertools
import os
import signal
import stat
import sys
import time
from contextlib import suppress

from autoscaler._util import temporary
from autoscaler.managers.local.memory.kernel_files import with_descendants
from autoscaler.managers.local.temporary.shared_memory import SHM, SharedMemoryWatch, remove_claimed

_VARIABLES = tuple(map(str.encode, temporary.VARIABLES))
_JVM_VARIABLE = temporary.JVM_VARIABLE.encode()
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
        self._unused_folder = ""
        self._watch = SharedMemoryWatch()
        self.pause_ms = _LONGEST_PAUSE_MS
        """How long the worker may sleep before the next `look`."""
        self._next_look_at = 0.0
        self._notifier: int | None = None
        if sys.platform == "linux":
            with suppress(OSError):  # A signal wakes the worker for each new file, before the command can be killed.
                signal.signal(signal.SIGIO, self._hurry)
                self._notifier = os.open(SHM, os.O_RDONLY)
                fcntl.fcntl(self._notifier, fcntl.F_NOTIFY, fcntl.DN_CREATE | fcntl.DN_MULTISHOT)

    def begin(self, program: bytes, environment: dict[bytes, bytes]) -> dict[bytes, bytes]:
        """Makes the folder, and returns the environment with it. Where none can be made, a command does without."""
        self._folder = self._make()
        if not self._folder:
            return environment
        self._watch.begin(self._container_folder or self._folder)
        variables = environment | dict.fromkeys(self._names, os.fsencode(self._folder))
        # A JVM announces this variable on stderr, so it is not forced on every script that might start one.
        if _JVM_VARIABLE in environment or program == b"java" or program.endswith(b"/java"):
            given = {temporary.JVM_VARIABLE: os.fsdecode(environment.get(_JVM_VARIABLE, b""))}
            variables[_JVM_VARIABLE] = os.fsencode(temporary.jvm_options(self._folder, given))
        return variables

    def look(self) -> None:
        """Looks for new shared memory, if a look is due. A file is mapped soon after it is made, so looks thin out."""
        if (now := time.monotonic()) < self._next_look_at:
            return
        self._next_look_at = now + self.pause_ms / 1000
        self.pause_ms = min(2 * self.pause_ms, _LONGEST_PAUSE_MS)
        if self._folder:
            self._watch.look(lambda: with_descendants([os.getpid()]))

    def end(self, *, succeeded: bool) -> None:
        if not self._folder:
            return
        if not succeeded:
            remove_claimed(self._container_folder or self._folder)
        self._watch.release()  # What is left is a successful command's output, or another program is using it.
        if not self._keep_if_unused():
            temporary.remove_tree(self._folder)
        self._folder = ""

    def close(self) -> None:
        if self._notifier is not None:  # Or SIGIO could kill the interpreter as it exits.
            os.close(self._notifier)
        self.end(succeeded=False)

    def _hurry(self, number: int, frame: object) -> None:
        self.pause_ms, self._next_look_at = _FIRST_PAUSE_MS, 0.0

    def _keep_if_unused(self) -> bool:
        """Renames an empty folder for the next command. On ext4, a new one can cost a tenth of a short command."""
        with suppress(OSError):
            mode = os.lstat(self._folder).st_mode
            if self._container_folder and mode == stat.S_IFDIR | 0o700 and not os.listdir(self._folder):
                os.rename(self._folder, renamed := f"{self._container_folder}/{next(self._numbers)}")
                self._unused_folder = renamed
                return True
        return False

    def _make(self) -> str:
        unused, self._unused_folder = self._unused_folder, ""
        if unused and os.access(unused, os.W_OK):
            return unused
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

"""Makes the temporary folders of containers with `private_tmp`, and removes them without blocking the manager."""

from __future__ import annotations

import os
import secrets
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from autoscaler._util import temporary
from autoscaler.managers.local.process.spawn import CannotStart, can_unshare_memory
from autoscaler.managers.local.temporary.shared_memory import SharedMemoryWatch, remove_claimed
from autoscaler.model.errors import quoted

_SYSTEM_FOLDERS = ("/tmp", "/var/tmp")
# A Unix socket's path has at most 103 bytes on macOS. `multiprocessing` adds 32, and `map` a folder for each input.
_LONGEST_PATH = 64


class TemporaryFolder:
    """One container's folder. `path` is its TMPDIR: the folder itself, or a shorter symlink to it."""

    def __init__(self, folder: str, path: str, environment: Mapping[str, str]) -> None:
        self._folder = folder
        self._path = path
        self._removal: threading.Thread | None = None
        self._watch: SharedMemoryWatch | None = None
        self.variables = dict.fromkeys(temporary.VARIABLES, path)
        self.has_own_shm = False
        """Whether the container is to have a /dev/shm of its own, which the kernel frees with its last process."""
        if temporary.FOLDER_PER_TASK in environment:
            self.variables[temporary.FOLDER_PER_TASK] = path
            return
        self.variables[temporary.JVM_VARIABLE] = temporary.jvm_options(path, environment)
        self.has_own_shm = can_unshare_memory()
        if not self.has_own_shm:
            self.variables[temporary.JOBLIB_VARIABLE] = environment.get(temporary.JOBLIB_VARIABLE, path)
            self._watch = SharedMemoryWatch()
            self._watch.begin(folder)

    @property
    def needs_samples(self) -> bool:
        return self._watch is not None

    def sample(self, members: Callable[[], Iterable[int]]) -> None:
        if self._watch:
            self._watch.look(members)

    def remove(self, *, succeeded: bool = False) -> bool:
        """Starts the removal, once the container's processes are gone. Returns True when it is complete."""
        if self._removal:
            return not self._removal.is_alive()
        if self._path != self._folder:
            temporary.remove_tree(self._path)
        if self._watch and succeeded:
            self._watch.release()
        with suppress(OSError):
            os.rmdir(self._folder)
            return True
        removal = threading.Thread(
            target=_remove_with_shared_memory, args=[self._folder], name="remove-tmp", daemon=True
        )
        with suppress(RuntimeError):  # No thread can start just now, and the next call tries again.
            removal.start()
            self._removal = removal
        return False

    def wait(self) -> None:
        if self._removal:
            self._removal.join()


class TemporaryFolders:
    """Names one manager's folders by its token. `record` takes each parent folder, before anything is made in it."""

    def __init__(self, token: str, run_dir: Path, record: Callable[[str], None]) -> None:
        self._prefix = _prefix(token)
        self._fallbacks = (*_SYSTEM_FOLDERS, str(run_dir))
        self._record = record

    def make(self, environment: Mapping[str, str]) -> TemporaryFolder:
        """Makes a folder in the environment's TMPDIR, or else wherever it can. Raises CannotStart if nowhere."""
        name = self._prefix + secrets.token_hex(4)
        given = [os.path.abspath(environment["TMPDIR"])] if environment.get("TMPDIR") else []
        folder = path = self._create([*given, *self._fallbacks], name, lambda new: os.mkdir(new, 0o700))
        if len(os.fsencode(folder)) > _LONGEST_PATH:
            with suppress(CannotStart):
                path = self._create(_SYSTEM_FOLDERS, name, lambda new: os.symlink(folder, new))
        return TemporaryFolder(folder, path, environment)

    def _create(self, parents: Iterable[str], name: str, create: Callable[[str], None]) -> str:
        failures = []
        for parent in parents:
            self._record(parent)
            try:
                create(path := os.path.join(parent, name))
            except OSError as error:
                failures.append(f"{quoted(parent, 200)}: {error.strerror}")
            else:
                return path
        raise CannotStart(f"private_tmp: cannot make a temporary folder in {', or in '.join(failures)}")


def remove_folders(token: str, parents: Iterable[str]) -> None:
    """Removes the folders that a manager left. Call it once its containers' processes are gone."""
    for parent in parents:
        with suppress(OSError):
            for path in [os.path.join(parent, name) for name in os.listdir(parent) if name.startswith(_prefix(token))]:
                with suppress(OSError):
                    if os.lstat(path).st_uid == os.geteuid():
                        _remove_with_shared_memory(path)


def _prefix(token: str) -> str:
    return f"tmp{token[:8]}"


def _remove_with_shared_memory(folder: str) -> None:
    remove_claimed(folder)
    temporary.remove_tree(folder)

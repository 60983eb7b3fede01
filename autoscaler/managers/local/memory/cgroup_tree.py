"""Locates the manager's own cgroup, and makes and removes the cgroup below it that holds the containers."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import time
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from autoscaler.managers.local.memory.kernel_files import number, read, read_pids, write

# A v2 cgroup cannot both hold processes and limit its children, so its processes move to a child of this name.
LEAF = "autoscaler-driver"


class OwnCgroup(NamedTuple):
    version: int
    mount: Path
    folder: Path


def cgroup_limits(own: OwnCgroup) -> list[int]:
    """Returns the memory limits, in bytes, of the cgroup and of its visible ancestors."""
    name = "memory.max" if own.version == 2 else "memory.limit_in_bytes"
    limits = []
    for folder in (own.folder, *own.folder.parents):
        if folder.is_relative_to(own.mount):
            with suppress(OSError, ValueError):  # No limit reads as "max".
                limits.append(int((folder / name).read_text()))
    return limits


def own_cgroup() -> OwnCgroup | None:
    """Returns this process's memory cgroup, or None if it has none that is visible."""
    try:
        memberships = os.fsdecode(Path("/proc/self/cgroup").read_bytes())
        mounts = os.fsdecode(Path("/proc/self/mountinfo").read_bytes())
    except OSError:
        return None
    return locate_cgroup(memberships, mounts)


def locate_cgroup(memberships: str, mounts: str) -> OwnCgroup | None:
    """Finds the memory cgroup, given the text of /proc/self/cgroup and /proc/self/mountinfo.

    It is in the v1 hierarchy if that has the memory controller, and otherwise in v2.
    """
    paths: dict[str, PurePosixPath] = {}
    for line in memberships.splitlines():
        _, controllers, name = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), PurePosixPath(name)))
    version, path = (1, paths["memory"]) if "memory" in paths else (2, paths.get(""))
    if path is None or ".." in path.parts:
        return None
    # A later mount hides an earlier one.
    for line in reversed(mounts.splitlines()):
        place, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if kind == "cgroup2" if version == 2 else (kind == "cgroup" and "memory" in options.split(",")):
            root, mount = (_unescaped(word) for word in place.split(" ")[3:5])
            if path.is_relative_to(root):
                return OwnCgroup(version, Path(mount), Path(mount, path.relative_to(root)))
    return None


def _unescaped(word: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), word)


def original_cgroup(own: OwnCgroup) -> Path:
    """Returns the cgroup that the client program started in; an earlier manager may have moved it to `LEAF`."""
    return own.folder.parent if own.version == 2 and own.folder.name == LEAF else own.folder


def build(folder: Path, version: int, movable: Set[int]) -> None:
    """Creates the cgroup `folder`, ready for children with memory limits. Only `movable` pids may move to `LEAF`."""
    if version == 1:
        folder.mkdir()
        if read(f"{folder}/memory.use_hierarchy").strip() != b"1":
            write(f"{folder}/memory.use_hierarchy", 1)
        # Child cgroups inherit a disabled OOM killer, and would then hang at their limit.
        if number(read(f"{folder}/memory.oom_control"), b"oom_kill_disable "):
            write(f"{folder}/memory.oom_control", 0)
        return
    original = folder.parent
    if b"memory" not in read(f"{original}/cgroup.controllers").split():
        raise OSError(f"{original} has no memory controller")
    with _locked(original):
        folder.mkdir()
        if b"memory" not in read(f"{original}/cgroup.subtree_control").split():
            _move_to_leaf(original, movable)
            write(f"{original}/cgroup.subtree_control", "+memory")
        write(f"{folder}/cgroup.subtree_control", "+memory")


def holds_only(folder: Path, pids: Set[int]) -> bool:
    """Returns whether the cgroup itself, apart from those below it, holds no processes but these."""
    return pids >= set(read_pids(f"{folder}/cgroup.procs"))


def describe(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else str(error)


def tear_down(folder: Path) -> None:
    """Undoes `build`, even one that failed partway."""
    for _ in range(200):  # A process stays in its cgroup for a moment after it is last listed.
        if remove(str(folder)):
            break
        time.sleep(0.01)
    original = folder.parent
    with suppress(OSError):
        if (original / LEAF).exists():
            with _locked(original):
                _move_back(original)


def members(folder: str) -> list[int]:
    """Returns the pids in a cgroup and below it. Those of another pid namespace show as 0, and are left out."""
    return [pid for path in _deepest_first(folder) for pid in read_pids(f"{path}/cgroup.procs") if pid]


def remove(folder: str) -> bool:
    """Removes a cgroup and those below it. Returns False if it is still busy."""
    for path in _deepest_first(folder):
        try:
            os.rmdir(path)
        except OSError as error:
            if error.errno == errno.EBUSY:
                return False
    return True


def _deepest_first(folder: str) -> list[str]:
    try:
        if os.stat(folder).st_nlink == 2:  # No subfolders, which saves listing some forty files.
            return [folder]
    except OSError:
        return []
    return [path for path, _, _ in os.walk(folder, topdown=False)]


def _move_to_leaf(original: Path, movable: Set[int]) -> None:
    if not (original / "cgroup.type").exists():
        return  # The root of the whole hierarchy may hold processes.
    pids = read_pids(f"{original}/cgroup.procs")
    if not movable >= set(pids):
        raise OSError(f"{original} holds other programs' processes")
    (original / LEAF).mkdir(exist_ok=True)
    for pid in pids:
        write(f"{original / LEAF}/cgroup.procs", pid)


def _move_back(original: Path) -> None:
    if any(child.is_dir() and child.name != LEAF for child in original.iterdir()):
        return  # Another manager still needs the memory controller here.
    write(f"{original}/cgroup.subtree_control", "-memory")
    for pid in members(str(original / LEAF)):
        with suppress(ProcessLookupError):
            write(f"{original}/cgroup.procs", pid)
    remove(str(original / LEAF))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keeps two managers of one client program from rearranging its cgroup at the same time."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)

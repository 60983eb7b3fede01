"""What this machine offers: the local manager's capabilities, how much memory, and which cgroup governs it."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from autoscaler.managers.local.memory.kernel_files import MIB
from autoscaler.model.protocol import Capability

CAPABILITIES = frozenset(
    {
        Capability.DISRUPT,
        Capability.PEAK_MEMORY,
        Capability.CONSTRAINTS,
        Capability.PLACEHOLDERS,
        Capability.PORTS,
        Capability.SHIPMENTS,
        Capability.OWN_NODES,
    }
)


class OwnCgroup(NamedTuple):
    version: int
    mount: Path
    folder: Path


def machine_memory_mb() -> int:
    """Physical memory, or the limit of our own cgroup or of an ancestor if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    if own := own_cgroup():
        limits += cgroup_limits(own)
    return min(limits) // MIB


def cgroup_limits(own: OwnCgroup) -> list[int]:
    name = "memory.max" if own.version == 2 else "memory.limit_in_bytes"
    limits = []
    for folder in (own.folder, *own.folder.parents):
        if folder.is_relative_to(own.mount):
            with suppress(OSError, ValueError):  # No limit reads as "max".
                limits.append(int((folder / name).read_text()))
    return limits


def own_cgroup() -> OwnCgroup | None:
    try:
        memberships = os.fsdecode(Path("/proc/self/cgroup").read_bytes())
        mounts = os.fsdecode(Path("/proc/self/mountinfo").read_bytes())
    except OSError:
        return None
    return locate_cgroup(memberships, mounts)


def locate_cgroup(memberships: str, mounts: str) -> OwnCgroup | None:
    """Our folder in the hierarchy that has the memory controller: v1 if it claims it, otherwise v2."""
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

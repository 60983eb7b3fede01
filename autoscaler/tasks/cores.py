"""Counts the cores that this process can use."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path

# A container sees its own cgroup here. Each entry's files hold a quota and then a period, for cgroup v2 and v1.
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def usable_cores(cgroup_mount: Path = Path("/sys/fs/cgroup")) -> int:
    """Returns the cores that this process may run on, or its container's CPU quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # No quota reads as "max" in v2, and as -1 in v1.
            quota, period = (int(word) for name in names for word in (cgroup_mount / name).read_text().split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores

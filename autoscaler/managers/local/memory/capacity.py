"""How much memory there is to share out among workers."""

from __future__ import annotations

import os
from contextlib import suppress

from autoscaler.managers.local.memory.cgroup_tree import cgroup_limits, own_cgroup
from autoscaler.managers.local.memory.kernel_files import KIB, MIB, number, read

_LEAST_RESERVE_MB = 128
# For the manager, the client program's growth, and the pages of code that both need in memory.
_RESERVE_BEYOND_CLIENT_MB = 80


def machine_memory_mb(client_pid: int = 0, configured_mb: int = 0) -> int:
    """Returns physical memory or, if it is lower, what a cgroup's limit leaves for workers.

    The client program and the manager count toward that limit, so some is reserved for them. The reserve yields to
    `configured_mb`, the memory that the settings share out. `client_pid` is this process by default.
    """
    physical_mb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // MIB
    own = own_cgroup()
    limit_mb = min(cgroup_limits(own) if own else [], default=physical_mb * MIB) // MIB
    if limit_mb >= physical_mb:
        return physical_mb
    return min(limit_mb, max(configured_mb, left_for_workers_mb(limit_mb, _held_mb(client_pid or os.getpid()))))


def left_for_workers_mb(limit_mb: int, client_mb: int) -> int:
    """Returns the limit less the reserve. A limit too small for the usual reserve still leaves workers a quarter."""
    return max(limit_mb - max(_LEAST_RESERVE_MB, client_mb + _RESERVE_BEYOND_CLIENT_MB), limit_mb // 4)


def _held_mb(pid: int) -> int:
    with suppress(OSError):
        status = read(f"/proc/{pid}/status")
        return (number(status, b"RssAnon:") + number(status, b"RssShmem:")) * KIB // MIB
    return 0

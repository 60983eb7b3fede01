"""Measures a task's memory from inside its worker."""

from __future__ import annotations

import os
import resource
import sys
from contextlib import suppress

from autoscaler.managers.local.memory.cgroup_tree import own_cgroup
from autoscaler.managers.local.memory.kernel_files import KIB, MIB, number, read, read_pids, write

_RESET_PEAK = 5


def max_resident_mb(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss // (MIB if sys.platform == "darwin" else KIB)


class PeakMeter:
    """Measures the peak of this process and its children, from one reading to the next."""

    def __init__(self) -> None:
        self._children = resource.getrusage(resource.RUSAGE_CHILDREN)

    def take_peak_mb(self) -> int:
        try:
            peak_mb = number(read("/proc/self/status"), b"VmHWM:") // KIB
            write("/proc/self/clear_refs", _RESET_PEAK)
        except OSError:  # Only Linux can reset the peak. Elsewhere, that of the process's whole life is an upper bound.
            peak_mb = max_resident_mb(resource.getrusage(resource.RUSAGE_SELF))
        earlier, self._children = self._children, resource.getrusage(resource.RUSAGE_CHILDREN)
        return peak_mb + (max_resident_mb(self._children) if self._children != earlier else 0)


class OomCounter:
    """Tells when the kernel has killed a process of this container for its memory.

    A task can outlive such a kill and seem to succeed, as `sh -c "large | wc"` does. The manager ends the container a
    moment later, but by then the driver might have taken the result.
    """

    def __init__(self) -> None:
        self._path = ""
        own = own_cgroup()
        # A cgroup that holds other programs counts their kills too.
        if own and set(read_pids(f"{own.folder}/cgroup.procs")) <= {os.getpid(), os.getppid()}:
            self._path = f"{own.folder}/{'memory.events' if own.version == 2 else 'memory.oom_control'}"
        self._kills_at_start = self._kills()

    @property
    def can_tell(self) -> bool:
        return bool(self._path)

    def has_killed(self) -> bool:
        return self._kills() > self._kills_at_start

    def _kills(self) -> int:
        with suppress(OSError):
            return number(read(self._path), b"oom_kill ") if self._path else 0
        return 0

"""The systemd unit that the manager was started in, and whether workers' cgroups may be made in it or outside it."""

from __future__ import annotations

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from autoscaler.managers.local.memory import cgroup_tree
from autoscaler.managers.local.memory.kernel_files import read

TIMEOUT = 30.0
# A unit's own cgroup. One that lies deeper belongs to whoever the unit delegates to, such as an outer pool or Slurm.
_UNIT_CGROUP = r"([^/]+\.slice/)*(user@(?P<user>\d+)\.service/([^/]+\.slice/)*)?_?(?P<name>[^/]+\.(service|scope))"
# Limits that a process would escape by leaving a cgroup, each with the values that mean no limit.
_LIMIT_FILES = ("memory.max", "memory.high", "cpu.max", "cpuset.cpus", "cpuset.mems", "io.max")
_NO_LIMIT = (b"", b"max")
_FILTERS = (
    "IPAddressDeny",
    "IPIngressFilterPath",
    "IPEgressFilterPath",
    "RestrictNetworkInterfaces",
    "SocketBindDeny",
    "BPFProgram",
    "DeviceAllow",
    "DevicePolicy",
)
_NO_FILTER = ("", "~", "auto")


class Unit:
    """A service or scope. `user` is the uid whose own systemd runs it, or None for the system's."""

    def __init__(self, name: str, folder: Path, user: int | None) -> None:
        self.name = name
        self.folder = folder
        self.user = user
        self.properties = show(name, user, "Delegate", "OOMPolicy", "KillMode", "TasksMax", *_FILTERS)

    @property
    def is_delegated(self) -> bool:
        return self.properties.get("Delegate") == "yes"

    def why_not_inside(self) -> str:
        """Returns why workers' cgroups cannot be made in this unit, or "" if they can."""
        if self.name.endswith(".service") and self.properties.get("KillMode") in ("process", "none"):
            # systemd cannot start a process in a cgroup that limits its children.
            return f"{self.name} could not restart while it held workers' cgroups"
        if not self.is_delegated and not os.access(self.folder, os.W_OK):
            return f"{self.name} lacks Delegate=yes"
        if self.properties.get("OOMPolicy", "continue") != "continue":
            lacking = "OOMPolicy=continue" if self.is_delegated else "Delegate=yes"
            return f"{self.name} lacks {lacking}"
        if not cgroup_tree.holds_only(self.folder, {os.getpid(), os.getppid()}):
            return f"{self.name} holds other programs' processes"
        return ""

    def limit_lost_by_moving(self, destination: Path) -> str:
        """Returns the name of a limit that applies to this unit and not to a cgroup in `destination`, or ""."""
        for name in _FILTERS:
            if self.properties.get(name, "") not in _NO_FILTER:
                return name
        for folder in (self.folder, *self.folder.parents):
            if destination.is_relative_to(folder):
                break
            for name in _LIMIT_FILES:
                with suppress(FileNotFoundError):
                    if read(f"{folder}/{name}").strip().partition(b" ")[0] not in _NO_LIMIT:
                        return name
        return ""


def own_unit(own: cgroup_tree.OwnCgroup) -> Unit | None:
    """Returns the unit whose own cgroup v2 this process is in, if any. Raises OSError if systemd does not answer."""
    folder = cgroup_tree.original_cgroup(own)
    if own.version != 2 or not _booted_with_systemd():
        return None
    found = re.fullmatch(_UNIT_CGROUP, str(folder.relative_to(own.mount)))
    return Unit(found["name"], folder, int(found["user"]) if found["user"] else None) if found else None


def show(unit: str, user: int | None, *names: str) -> dict[str, str]:
    """Returns a unit's properties. Those that this version of systemd lacks are left out."""
    lines = call("systemctl", user, "show", f"--property={','.join(names)}", "--", unit).splitlines()
    return {name: value for name, _, value in (line.partition("=") for line in lines)}


def call(program: str, user: int | None, *arguments: str) -> str:
    """Runs `systemctl` or `busctl` against the system's systemd or a user's. Returns its output, or raises OSError."""
    # The inherited environment may lack the user's bus, as under cron, or name another user's, as after `su`.
    environment = {"PATH": f"{os.defpath}:{os.environ.get('PATH', '')}", "XDG_RUNTIME_DIR": f"/run/user/{user or 0}"}
    command = [program, "--system" if user is None else "--user", *arguments]
    try:
        result = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"systemd did not answer within {TIMEOUT:g} s") from None
    if result.returncode:
        raise OSError(f"{program}: {' '.join(result.stderr.split())}")
    return result.stdout


def _booted_with_systemd() -> bool:
    if not os.path.isdir("/run/systemd/system"):
        return False
    # A container may share /run with its host, whose systemd would take our pid for that of another process.
    with suppress(OSError):  # /proc may hide other users' processes.
        return read("/proc/1/comm") == b"systemd\n"
    return True

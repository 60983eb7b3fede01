"""Moves the manager into a delegated scope of its own, where the unit that started it cannot hold workers' cgroups."""

from __future__ import annotations

import os
import pwd
import secrets
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from autoscaler.managers.local.memory import cgroup_tree
from autoscaler.managers.local.memory.systemd_unit import TIMEOUT, Unit, call, own_unit, show

_SYSTEMD = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager")
_START_UNIT = (*_SYSTEMD, "StartTransientUnit", "ssa(sv)a(sa(sv))")
_UNLIMITED = str(2**64 - 1)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.25
# `read` returns when the manager exits. Staying until then makes `systemctl stop` wait for the workers to end.
_RELAY_SCRIPT = """trap "" HUP INT; trap 'trap "" TERM; kill $PPID; read -r nothing' TERM; read -r nothing"""


class Scope:
    """The manager's own scope, if it needs one. systemd removes the scope once it is empty.

    A sleeping shell, the relay, stays in the original unit. Whatever stops that unit's processes reaches the relay, and
    the manager then gets SIGTERM. A dependency between the units would not do: they may belong to different systemds.
    """

    def __init__(self) -> None:
        self._relay: subprocess.Popen[bytes] | None = None

    @property
    def relay_pids(self) -> set[int]:
        """The relay, if there is one. It shares the manager's cgroup if systemd gave no scope."""
        return {self._relay.pid} if self._relay else set()

    def enter_if_needed(self, own: cgroup_tree.OwnCgroup) -> cgroup_tree.OwnCgroup:
        """Returns the cgroup below which to make workers' cgroups, or raises OSError to say why there is none."""
        unit = own_unit(own)
        if unit is None:
            return own
        problem = unit.why_not_inside()
        if unit.is_delegated and not problem:
            return own
        try:
            return self._enter(unit, own.mount)
        except OSError as error:
            if problem:
                raise OSError(f"{problem}, and {cgroup_tree.describe(error)}") from None
            return own

    def reaped(self, pid: int) -> None:
        """Records that a child was reaped. If it was the relay, ends the manager."""
        if self._relay and self._relay.pid == pid:
            self._relay.returncode = -signal.SIGKILL  # Otherwise Popen would signal a pid that may have been reused.
            self.close()
            os.kill(os.getpid(), signal.SIGTERM)

    def close(self) -> None:
        relay, self._relay = self._relay, None
        if relay:
            with relay:
                relay.kill()

    def _enter(self, unit: Unit, mount: Path) -> cgroup_tree.OwnCgroup:
        user = os.geteuid() or None
        parent = _parent_cgroup(unit, user, mount)
        if limit := unit.limit_lost_by_moving(parent):
            raise OSError(f"a scope outside it would escape its {limit}")
        name = f"autoscaler-{secrets.token_hex(8)}.scope"
        tasks = unit.properties.get("TasksMax", "")
        properties = [
            ("Description", "s", f"Workers of a pool that was started in {unit.name}"),
            ("PIDs", "au", "1", str(os.getpid())),
            ("Delegate", "b", "true"),
            ("CollectMode", "s", "inactive-or-failed"),
            ("TasksMax", "t", tasks if tasks.isdigit() else _UNLIMITED),
            *([("Slice", "s", parent.name.removeprefix("_"))] if parent.suffix == ".slice" else []),
        ]
        self._relay = subprocess.Popen(
            ["/bin/sh", "-c", _RELAY_SCRIPT, "autoscaler-relay"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
        # The relay is kept even if this fails, since a systemd that was only slow may still move the manager.
        words = [str(len(properties)), *(word for each in properties for word in each)]
        call("busctl", user, "call", "--", *_START_UNIT, name, "fail", *words, "0")  # No auxiliary units.
        return _wait_until_moved(name, user)


def _parent_cgroup(unit: Unit, user: int | None, mount: Path) -> Path:
    """Returns the cgroup that the scope would be in. Root asks the system's systemd; others may ask only their own."""
    if unit.user == user:
        return unit.folder.parent
    if user is None:
        return mount / f"user.slice/user-{unit.user}.slice"
    users_slice = mount / f"user.slice/user-{user}.slice"
    # A user's systemd ends with their last session, unless they linger, and would take the workers with it.
    if not unit.folder.is_relative_to(users_slice) and not os.path.exists(f"/var/lib/systemd/linger/{_name_of(user)}"):
        raise OSError(f"a scope outside it needs `loginctl enable-linger {_name_of(user)}`")
    return users_slice / f"user@{user}.service"


def _name_of(user: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(user).pw_name
    return str(user)


def _wait_until_moved(name: str, user: int | None) -> cgroup_tree.OwnCgroup:
    """systemd answers once it has queued the scope's start, and moves the process afterwards."""
    deadline, pause = time.monotonic() + TIMEOUT, _FIRST_PAUSE
    while True:
        is_over = time.monotonic() > deadline or (pause == _LONGEST_PAUSE and not show(name, user, "Job").get("Job"))
        if (own := cgroup_tree.own_cgroup()) and own.folder.name == name:
            return own
        if is_over:
            raise OSError(f"systemd did not start {name}")
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)

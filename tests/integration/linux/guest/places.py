"""The places in which a program can run on a modern Linux, and a way to run one there and find what it leaves."""

from __future__ import annotations

import itertools
import json
import shlex
from pathlib import Path
from typing import Any

from tests.integration.linux.guest.machine import PATH, Guest

PROGRAMS = Path(__file__).parents[1] / "programs"
# Alice lingers, so her own systemd always runs. Bob's runs while he is logged in. Carol never logs in.
USERS = {"alice": 2001, "bob": 2002, "carol": 2003}
CONTAINER_MB = 400
SLEEPING_POOL = '[profiles.a]\ncommand = ["sleep", "9999"]\nworkers = 1\nmemory = 16\n'
WORKERS = "pgrep --full '^sleep 9999'"

_numbers = itertools.count(1)


def as_user(user: str) -> str:
    """Returns a prefix that runs a command as the user, without logging in."""
    uid = USERS.get(user, 0)
    return f"setpriv --reuid={uid} --regid={uid} --clear-groups env XDG_RUNTIME_DIR=/run/user/{uid}"


def login(user: str) -> str:
    return f"runuser --login {user} --command 'sh {{script}}; exit $?'"


def scope(user: str, *properties: str) -> str:
    manager = "--system" if user == "root" else "--user"
    return f"{as_user(user)} systemd-run {manager} --scope {_options(properties)} sh {{script}}"


def service(user: str, *properties: str, command: str = "sh {script}") -> str:
    """A service of the system's systemd."""
    return f"systemd-run --wait {_options((f'User={user}', *properties))} {command}"


def container(user: str) -> str:
    """A container as Docker makes it: its own namespaces and memory limit, a read-only cgroup, and no systemd."""
    namespaces = "unshare --cgroup --mount --pid --fork --mount-proc"
    command = f"{namespaces} sh {PROGRAMS}/container_init.sh {as_user(user)} sh {{script}}"
    return service("root", f"MemoryMax={CONTAINER_MB}M", "OOMPolicy=kill", command=command)


def _options(properties: tuple[str, ...]) -> str:
    return " ".join(("--collect --unit={name}", *(f"--property={each}" for each in properties)))


class Trial:
    """A folder, and the processes that have its name in the variable TRIAL. A unit that it starts has that name too."""

    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        self.name = f"trial-{next(_numbers)}"
        self.folder = f"/run/trials/{self.name}"
        guest.run(f"mkdir -p -m 777 {self.folder}")

    def start(self, place: str, command: str) -> None:
        script = f"{self.folder}/script"
        variables = f"TRIAL={self.name} PATH={shlex.quote(PATH)}"
        self.guest.write(script, f"cd {self.folder}; exec env {variables} {command} >out 2>err")
        launch = place.format(name=self.name, script=script)
        self.guest.run(f"cd {self.folder}; (set +e; {launch}; echo $? >code) >launch 2>&1 </dev/null &")

    def first_line(self) -> Any:
        """Waits for the command to print a line of JSON."""
        self.guest.wait_for(f"cd {self.folder}; test -s code || read -r line <out")
        line = self.guest.run(f"cd {self.folder}; test ! -e out || head -n 1 out")
        assert line, self.complaints()
        return json.loads(line)

    def output(self, code: int = 0) -> str:
        """Waits for the command to exit with `code`, and returns its stdout."""
        actual = self.guest.wait_for(f"read -r code <{self.folder}/code; echo $code")
        assert actual == str(code), self.complaints()
        return self.guest.run(f"cat {self.folder}/out")

    def complaints(self) -> str:
        return self.guest.attempt(f"cd {self.folder}; tail -n 30 code launch out err; journalctl -n 15")[1]

    def pids(self) -> list[int]:
        found = self.guest.attempt(f"grep -lsxz TRIAL={self.name} /proc/[0-9]*/environ")[1]
        return [int(path.split("/")[2]) for path in found.split()]

    def pid_of(self, word: str) -> int:
        """Returns the one process whose command line holds `word`."""
        (pid,) = set(self.pids()) & set(map(int, self.guest.run(f"pgrep --full {word}").split()))
        return pid

    def wait_until_nothing_is_left(self) -> None:
        """Waits until none of its processes is left, and no pool's cgroup or scope."""
        self.guest.wait_for(f"! grep -lsxz TRIAL={self.name} /proc/[0-9]*/environ | grep .")
        self.guest.wait_for("! find /sys/fs/cgroup -type d -name 'autoscaler-*' | grep .")

    def kill(self) -> None:
        self.guest.attempt(f"kill -9 {' '.join(map(str, self.pids()))}")

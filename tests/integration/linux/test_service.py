"""`autoscaler serve` as a unit that keeps its workers through a restart."""

import json
import sys
from pathlib import Path

import pytest

from tests.integration.linux.guest.machine import ROOT
from tests.integration.linux.guest.places import SLEEPING_POOL, WORKERS, as_user


class Service:
    """The example unit, in a user's own systemd or else the system's, with `settings` added to it."""

    def __init__(self, trial, user=None, settings=""):
        self._guest = guest = trial.guest
        self.systemctl = f"{as_user(user)} systemctl --user" if user else "systemctl"
        self._as_owner = as_user(user or "root")
        self._configuration = f"/home/{user}/.config" if user else "/etc"
        units = f"{self._configuration}/systemd/{'user' if user else 'system'}"
        self._log = f"{trial.folder}/log"
        for_the_test = f"Environment=TRIAL={trial.name}\nStandardOutput=append:{self._log}\n"
        guest.run(f"ln -sf {Path(sys.executable).parent}/autoscaler /usr/local/bin")
        guest.write(f"{self._configuration}/autoscaler.toml", SLEEPING_POOL)
        guest.write(f"{units}/autoscaler.service", (ROOT / "examples/systemd/autoscaler.service").read_text())
        guest.write(f"{units}/autoscaler.service.d/test.conf", f"[Service]\n{for_the_test}{settings}")
        if user:
            guest.run(f"chown -R {user} {self._configuration}")
        guest.run(f"{self.systemctl} daemon-reload; {self.systemctl} enable --now autoscaler")

    def show(self, name):
        return self._guest.run(f"{self.systemctl} show -P {name} autoscaler")

    def wait_until_serving(self, instead_of="0"):
        """Waits until a main process other than `instead_of` has taken over the pool, and returns its pid."""
        started = self._guest.wait_for(f"{self.systemctl} show -P MainPID autoscaler | grep -vx -e 0 -e {instead_of}")
        self._guest.wait_for(f"grep -q 'Serving pool' {self._log}")
        self._guest.run(f"truncate --size=0 {self._log}")
        return started

    def command(self, words):
        state_dir = self._guest.run(f"tr '\\0' '\\n' </proc/{self.show('MainPID')}/cmdline | tail -n 1")
        return self._guest.run(f"{self._as_owner} autoscaler {words} --state-dir {state_dir}")

    def remove(self):
        self._guest.run(f"{self.systemctl} disable --now autoscaler; rm -rf /var/lib/autoscaler")


@pytest.fixture
def install(trial):
    services = []

    def install(**options):
        services.append(Service(trial, **options))
        return services[-1]

    yield install
    for service in services:
        service.remove()


def test_the_example_unit_keeps_its_workers_until_the_pool_is_stopped(install, trial, guest):
    service = install(user="alice")
    first = service.wait_until_serving()
    worker = guest.wait_for(WORKERS)
    assert guest.run(f"cat /sys/fs/cgroup$(cut -d: -f3 /proc/{worker}/cgroup)/memory.max") == str(16 << 20)

    guest.run(f"{service.systemctl} restart autoscaler")
    service.wait_until_serving(instead_of=first)
    (adopted,) = json.loads(service.command("status --json"))["profiles"]["a"]["workers"]
    assert (adopted["native_id"], adopted["attempt"], guest.run(WORKERS)) == (worker, 1, worker)

    service.command("stop")
    trial.wait_until_nothing_is_left()
    assert (service.show("ActiveState"), service.show("Result")) == ("inactive", "success")


@pytest.mark.parametrize(("user", "signal"), [("root", "KILL"), ("carol", "TERM")])
def test_a_delegated_unit_restarts_after_kill_9(install, trial, guest, user, signal):
    service = install(settings=f"User={user}\nDelegate=yes\nRestart=always\n")
    first = service.wait_until_serving()
    worker = guest.wait_for(WORKERS)
    # Carol has no systemd of her own to ask for a scope, so her workers are watched.
    assert (".scope/" in guest.run(f"cat /proc/{worker}/cgroup")) == (user == "root")

    guest.run(f"kill -9 {first}")
    service.wait_until_serving(instead_of=first)
    assert (guest.run(WORKERS), service.show("NRestarts")) == (worker, "1")

    guest.run(f"systemctl stop autoscaler; systemctl kill --signal={signal} autoscaler")
    trial.wait_until_nothing_is_left()

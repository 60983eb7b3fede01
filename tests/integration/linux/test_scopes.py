"""When the manager asks systemd for a scope of its own, and when it does not."""

import json
import re

import pytest

from tests.integration.linux.guest.places import PROGRAMS, SLEEPING_POOL, WORKERS, as_user, scope, service

OWN_SCOPE = r"autoscaler-\w+\.scope/autoscaler-driver"
OWN_UNIT = r"trial-\d+\.\w+/autoscaler-driver"
IN_A_SHELL = "sh -c 'sh -c \"sh {script}; exit\"; exit'"


def enforcement(trial, place):
    trial.start(place, f"python {PROGRAMS}/enforcement.py")
    found = json.loads(trial.output())
    trial.wait_until_nothing_is_left()
    return found


@pytest.mark.parametrize(
    ("place", "cgroup"),
    [
        pytest.param(scope("alice", "Delegate=yes"), OWN_UNIT, id="delegated"),
        pytest.param(service("root", "Delegate=yes", command=IN_A_SHELL), OWN_SCOPE, id="shared with a shell"),
        pytest.param(service("root", "Delegate=yes", "OOMPolicy=stop"), OWN_SCOPE, id="stops at an OOM"),
        pytest.param(service("root", "Slice=batch.slice"), f"batch.slice/{OWN_SCOPE}", id="in a slice"),
        pytest.param(service("alice"), f"user@2001.service/app.slice/{OWN_SCOPE}", id="a user who lingers"),
        pytest.param(
            service("root", "CPUQuota=150%", "OOMPolicy=continue"), OWN_UNIT, id="limited, but survives an OOM"
        ),
    ],
)
def test_where_workers_cgroups_are_made(trial, place, cgroup):
    found = enforcement(trial, place)
    assert (found["name"], found["note"]) == ("cgroup v2", "")
    assert re.search(f"/{cgroup}$", found["cgroup"])


@pytest.mark.parametrize(
    ("place", "reason"),
    [
        (service("root", "CPUQuota=150%"), "cpu.max"),
        (service("root", "IPAddressDeny=any"), "IPAddressDeny"),
        (service("root", "ProtectControlGroups=yes"), "read-only"),
    ],
    ids=["processor", "network", "cgroups"],
)
def test_workers_never_escape_a_units_limits(trial, place, reason):
    found = enforcement(trial, place)
    assert found["name"] == "watch" and reason in found["note"]
    assert trial.name in found["cgroup"]


def test_workers_in_our_scope_end_with_a_killed_manager_and_with_the_unit(trial, guest):
    # `serve` leaves its workers running when it gets SIGTERM.
    guest.write(f"{trial.folder}/pool.toml", SLEEPING_POOL)
    trial.start(scope("alice"), "autoscaler serve pool.toml --state-dir state")
    first = guest.wait_for(WORKERS)
    guest.run(f"kill -9 $(head -n 1 {trial.folder}/state/manager/manager.lock)")
    worker = guest.wait_for(f"{WORKERS} | grep -vx {first}")
    assert guest.run(WORKERS) == worker
    assert ".scope/autoscaler-" in guest.run(f"cat /proc/{worker}/cgroup")
    guest.run(f"{as_user('alice')} systemctl --user stop {trial.name}.scope; test ! -e /proc/{worker}")
    trial.wait_until_nothing_is_left()

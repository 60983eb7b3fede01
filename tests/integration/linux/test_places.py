"""One pool in each place. The tests of a place share it, and the last one kills it."""

from typing import NamedTuple

import pytest

from tests.integration.linux.guest.places import CONTAINER_MB, PROGRAMS, Trial, container, login, scope, service


class Place(NamedTuple):
    launch: str
    why_watched: str = ""
    is_container: bool = False


PLACES = {
    "a user's login session": Place(login("bob")),
    "root's login session": Place(login("root")),
    "a user's scope": Place(scope("alice")),
    "root's scope": Place(scope("root")),
    "a user's service": Place(service("carol"), why_watched="lacks Delegate=yes"),
    "root's service": Place(service("root")),
    "a user's delegated service": Place(service("carol", "Delegate=yes")),
    "root's delegated service": Place(service("root", "Delegate=yes")),
    "a user's container": Place(container("carol"), why_watched="read-only", is_container=True),
    "root's container": Place(container("root"), why_watched="read-only", is_container=True),
}


@pytest.fixture(scope="module", params=PLACES)
def place(request):
    return PLACES[request.param]


@pytest.fixture(scope="module")
def pool(guest, place):
    trial = Trial(guest)
    trial.start(place.launch, f"python {PROGRAMS}/driver.py {'--crowd' * place.is_container}")
    yield trial
    trial.kill()


@pytest.fixture(scope="module")
def report(pool):
    return pool.first_line()


def events(report, profile, kind):
    return [event for event in report["events"] if (event["profile"], event["kind"]) == (profile, kind)]


def test_the_kernel_enforces_limits_or_the_status_says_why_not(report, place):
    enforcement, note = report["status"]["memory_enforcement"], report["status"]["enforcement_note"]
    if place.why_watched:
        assert enforcement == "watch" and place.why_watched in note and "\n" not in note
    else:
        assert (enforcement, note) == ("cgroup v2", "")


def test_a_worker_climbs_and_its_peak_is_right(report):
    *failures, last = events(report, "climbs", "exited")
    assert [(each["memory_mb"], each["cause"]) for each in failures] == [(64, "out_of_memory"), (128, "out_of_memory")]
    assert (last["memory_mb"], last["exit_status"]) == (256, 0)
    assert 150 <= last["peak_mb"] <= 165


def test_a_worker_grows_in_place(report):
    (only,) = events(report, "grows", "exited")
    assert only["exit_status"] == 0 and 150 <= only["peak_mb"] <= 165
    assert events(report, "grows", "grown")[-1]["memory_mb"] == 256


def test_workers_get_all_the_memory_but_what_the_pool_itself_needs(report, place, guest):
    (node,) = report["status"]["nodes"]
    if place.is_container:
        assert node["memory_mb"] == CONTAINER_MB - 128
        assert [(each["memory_mb"], each["exit_status"]) for each in events(report, "crowds", "exited")] == [
            (128, 0)
        ] * 3
    else:
        assert node["memory_mb"] == int(guest.run("grep MemTotal /proc/meminfo").split()[1]) // 1024


def test_nothing_is_left_after_the_driver_is_killed(report, pool, guest):
    assert report["status"]["profiles"]["stays"]["ready"] == 2
    guest.run(f"kill -9 {pool.pid_of('driver.py')}")
    pool.wait_until_nothing_is_left()

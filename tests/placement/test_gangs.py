"""Gangs, on a node with room for four workers."""

import pytest

from autoscaler import Refused, WorkerFailed
from tests.placement.harness import placed, profile
from tests.support.cli import autoscaler
from tests.support.service import Service
from tests.support.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.usefixtures("processes")

POOL = """
[manager]
memory = 256
[profiles.other]
command = "sleep 600"
memory = 64
workers = 1
[profiles.gang]
basis = "other"
gang = "hard"
"""


def test_a_gang_with_room_for_three_of_four_releases_all_at_its_timeout(tmp_path, processes):
    with Service(tmp_path, POOL + "gang_timeout = 1") as service:
        client = service.client
        client.wait_ready(timeout=PATIENCE)
        with pytest.raises(Refused, match="can never start"):
            client.scale("gang", 5)
        client.scale("gang", 4)
        with pytest.raises(WorkerFailed, match="only 3 of 4 workers"):
            client.wait_ready("gang", timeout=PATIENCE)
        client.scale("other", 4)
        client.wait_ready("other", timeout=PATIENCE)
        assert not [each for each in client.events(follow=False) if (each.kind, each.profile) == ("started", "gang")]
        assert "gang: gang: failed" in service.cli("status").stdout
        assert client.audit() == []


def test_a_reservation_survives_a_crash(tmp_path, processes):
    with Service(tmp_path, POOL) as service:
        client = service.client
        client.wait_ready(timeout=PATIENCE)
        client.scale("gang", 4)
        wait_until(lambda: profile(client, "gang").states.get("reserved") == 3)
        service.kill()
        service.start()
        status = profile(client, "gang")
        assert (status.gang, status.states, placed(processes, "gang")) == (
            "reserving",
            {"pending": 1, "reserved": 3},
            [],
        )
        assert client.audit() == []

        client.scale("other", 0)
        client.wait_ready(timeout=PATIENCE)
        assert (profile(client, "gang").gang, len(placed(processes, "gang"))) == ("formed", 4)
        assert client.audit() == []


def test_check_refuses_a_gang_that_can_never_start(tmp_path):
    file = tmp_path / "pool.toml"
    file.write_text(POOL + "workers = 5")
    result = autoscaler("check", file)
    assert (result.returncode, "can never start" in result.stderr) == (2, True)

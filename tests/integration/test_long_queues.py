"""Stops a service in which four real workers run and many more wait for their memory."""

import pytest

from tests.support.service import Service
from tests.support.waiting import PATIENCE, wait_until


@pytest.mark.parametrize("how", ["stop", "scale", "remove"])
def test_ending_a_long_queue_starts_none_of_it(tmp_path, how):
    starts = tmp_path / "starts"
    starts.touch()
    pool_file = (
        '[manager]\nmemory = "256MiB"\n[profiles.etl]\nworkers = 30000\nmemory = "64MiB"\n'
        f'command = ["sh", "-c", "echo >>{starts}; exec sleep 600"]\n'
    )
    with Service(tmp_path, pool_file) as service:
        client = service.client
        wait_until(lambda: client.status(workers=False).profiles["etl"].states == {"pending": 29_996, "running": 4})
        wait_until(lambda: starts.stat().st_size == 4)
        if how != "stop":
            client.scale("etl", 0) if how == "scale" else client.remove("etl")
            client.wait_done(timeout=PATIENCE)

    assert starts.stat().st_size == 4

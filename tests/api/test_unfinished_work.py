"""Waits for done workers that are cut short, with real workers."""

import pytest

from autoscaler import Pool, Profile, WorkerFailed
from autoscaler.api.transport.base import Goal
from tests.support.service import SLEEPERS, Service
from tests.support.waiting import PATIENCE


def test_a_wait_fails_when_a_ttl_lapses_or_another_caller_stops_its_shards():
    with Pool({"etl": Profile(["sleep", "600"], indexed=True, memory="32MiB")}) as pool:
        pool.scale("etl", 2, ttl=0.05)
        with pytest.raises(WorkerFailed, match="2 workers were stopped unfinished, since its ttl ran out"):
            pool.wait_done("etl", PATIENCE)

        pool.scale("etl", 2)
        waiting = pool._transport().wait(Goal.DONE, None, PATIENCE)
        pool.scale("etl", 0)
        with pytest.raises(WorkerFailed, match="scaled down during the wait"):
            waiting.result()
        pool.wait_done("etl", PATIENCE)


def test_a_client_s_wait_learns_of_shards_that_were_stopped_while_it_was_cut_off(tmp_path):
    with Service(tmp_path, SLEEPERS + "indexed = true\nworkers = 2\n") as service:
        service.client.wait_ready(timeout=PATIENCE)
        waiting = service.client._transport().wait(Goal.DONE, "etl", PATIENCE)
        service.kill()
        with Pool.from_file(service.pool_file, state_dir=service.state_dir) as pool:
            pool.scale("etl", 0)
            pool.detach()
        service.start()

        with pytest.raises(WorkerFailed, match="2 workers were stopped unfinished") as caught:
            waiting.result()
        assert caught.value.reason == "STOPPED_UNFINISHED"
        service.client.wait_done("etl", PATIENCE)

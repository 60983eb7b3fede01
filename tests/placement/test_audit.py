"""An audit reports persistent differences, and ignores those that a message in flight causes."""

import asyncio
import json
from dataclasses import replace

import pytest

from autoscaler import Pool, Profile
from autoscaler.api.pool_file import read_pool_file
from autoscaler.controller import audit
from autoscaler.model.protocol import AllocateBatch, ContainerRequest, Launch
from autoscaler.service.server import serving
from tests.support.cli import autoscaler
from tests.support.service import SLEEPERS
from tests.support.waiting import PATIENCE, wait_until
from tests.support.workers import SLEEP

pytestmark = pytest.mark.usefixtures("processes")


def test_status_check_passes_and_then_fails_on_a_stray(tmp_path, processes, monkeypatch):
    file, state_dir = tmp_path / "pool.toml", tmp_path / "state"
    file.write_text(SLEEPERS + "workers = 1")

    def check(pool):
        pool.wait_ready(timeout=PATIENCE)
        passed = autoscaler("status", "--check", "--state-dir", state_dir)
        assert (passed.returncode, passed.stdout.splitlines()[-1]) == (0, "The audit found nothing wrong.")

        runtime = pool._runtime
        with monkeypatch.context() as patch:
            # Otherwise the controller would release the stray at once.
            patch.setattr(runtime._connection, "submit", lambda effects: None)
            stray = ContainerRequest(99, Launch("stray", SLEEP), 0, 1, 32)
            runtime.manager.allocate(runtime._connection.session, AllocateBatch(requests=[stray]))
            wait_until(lambda: processes.workers("stray-0"))
            failed = autoscaler("status", "--check", "--json", "--state-dir", state_dir)
        assert failed.returncode == 1
        assert json.loads(failed.stdout)["findings"] == [
            "container 99 is a stray: it is running on local at the manager, but not in the ledger"
        ]

    async def serve():
        async with serving(read_pool_file(file), state_dir, None, None, None) as service:
            try:
                await asyncio.to_thread(check, service.pool._pool)
            finally:
                await service.stop()

    asyncio.run(serve())


def test_each_kind_of_disagreement_is_a_finding():
    with Pool({"w": Profile(SLEEP, workers=2, memory=32)}, manager={"memory": 256}) as pool:
        pool.wait_ready(timeout=PATIENCE)
        runtime = pool._runtime
        true = runtime.manager.inventory(runtime.application_id)
        first = min(true.containers, key=lambda each: each.id)
        false = replace(true, containers=[replace(first, node="x")], nodes=[replace(true.nodes[0], free_mb=1)])
        findings = runtime.loop.ask(lambda now: audit.compare(runtime.controller.workforce, false)).result()
        resized = replace(true, containers=[each.grown_to(64) if each is first else each for each in true.containers])
        sizes = runtime.loop.ask(lambda now: audit.compare(runtime.controller.workforce, resized)).result()
    assert list(sizes.values()) == ["container 1 of w-0 has 32 MiB in the ledger, but 64 MiB at the manager"]
    assert list(findings.values()) == [
        "container 1 of w-0 is running on local in the ledger, but running on x at the manager",
        "container 2 of w-1 is in the ledger, but the manager does not have it",
        "node local has 256 MiB in all, but 64 MiB used and 1 MiB free",
    ]


def test_a_busy_pool_has_no_findings():
    with Pool({"w": Profile(SLEEP, memory=16)}) as pool:
        for workers in (20, 0, 10, 3, 15):
            pool.scale("w", workers)
            assert pool.audit() == []

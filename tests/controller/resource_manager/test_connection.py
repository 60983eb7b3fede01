"""The controller's connection to a manager, over real gRPC."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import grpc
import pytest

from autoscaler import AutoscalerError, Pool, Profile
from autoscaler.controller import runtime
from autoscaler.controller.resource_manager import session as manager_session
from autoscaler.controller.resource_manager.client import ManagerClient
from autoscaler.model.errors import Reason
from autoscaler.model.protocol import AllocateBatch, ContainerRequest, ExitStatus, Launch, Registration
from autoscaler.rpc.endpoints import MAX_MESSAGE_BYTES
from tests.controller.resource_manager.faulty_manager import FaultyManager
from tests.support.waiting import PATIENCE, wait_until
from tests.support.workers import runs_attempt

PROFILES = {"w": Profile("work")}


@pytest.fixture
def manager(tmp_path: Path) -> Iterator[FaultyManager]:
    with closing(FaultyManager(tmp_path)) as manager:
        yield manager


def profile(pool: Pool, count: int) -> None:
    pool.scale("w", count)
    pool.wait_ready(timeout=PATIENCE)


def test_a_silent_watch_is_replaced_by_a_snapshot(manager: FaultyManager, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(manager_session, "KEEPALIVE", 0.1)
    with Pool(PROFILES, manager=manager.table) as pool:
        profile(pool, 2)
        manager.preempt_unreported("stall")
        wait_until(lambda: runs_attempt(pool, "w-0", 2))
        assert len(manager.servicer.cursors) > 1 and not any(manager.servicer.cursors)
    assert manager.backend.started == [("w-0", 1), ("w-1", 1), ("w-0", 2)]


def test_a_start_waits_longer_for_its_snapshot_than_for_an_answer(
    manager: FaultyManager, monkeypatch: pytest.MonkeyPatch
) -> None:
    ask = runtime.Loop.ask

    def ask_once_registered(loop, *arguments):
        wait_until(lambda: manager.servicer.cursors)
        return ask(loop, *arguments)

    monkeypatch.setattr(runtime.Loop, "ask", ask_once_registered)
    monkeypatch.setattr(runtime, "_TIME_TO_CONNECT", 0)
    monkeypatch.setattr(manager_session, "KEEPALIVE", 0.1)
    manager.servicer.next_update = "stall"
    with Pool(PROFILES, manager=manager.table) as pool:
        profile(pool, 1)
    assert manager.backend.started == [("w-0", 1)]


def test_a_broken_watch_resumes_from_its_cursor(manager: FaultyManager) -> None:
    with Pool(PROFILES, manager=manager.table) as pool:
        profile(pool, 2)
        manager.preempt_unreported("break")
        wait_until(lambda: runs_attempt(pool, "w-0", 2))
        assert [cursor > 0 for cursor in manager.servicer.cursors] == [False, True]
    assert manager.backend.started == [("w-0", 1), ("w-1", 1), ("w-0", 2)]


def test_a_call_whose_reply_is_lost_is_retried_and_starts_nothing_twice(manager: FaultyManager) -> None:
    manager.servicer.reply_faults = [grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED]
    with Pool(PROFILES, manager=manager.table) as pool:
        profile(pool, 2)
        profile(pool, 3)
        assert manager.servicer.asks == [[1, 2], [1, 2], [1, 2], [3]]
    assert manager.backend.started == [("w-0", 1), ("w-1", 1), ("w-2", 1)]


def test_a_problem_is_cleared_once_the_manager_answers_again(manager: FaultyManager) -> None:
    with Pool(PROFILES, manager=manager.table) as pool:
        manager.servicer.deaf = True
        pool.scale("w", 1)
        wait_until(lambda: "cannot be reached" in pool.status().problem)
        manager.servicer.deaf = False
        pool.wait_ready(timeout=PATIENCE)
        wait_until(lambda: not pool.status().problem)


def test_a_problem_lasts_while_only_the_watch_works(manager: FaultyManager) -> None:
    with Pool(PROFILES, manager=manager.table) as pool:
        profile(pool, 1)
        manager.servicer.deaf = True
        pool.scale("w", 2)
        wait_until(lambda: pool.status().problem)
        manager.call(lambda: manager.backend.stop(next(iter(manager.backend.live)), ExitStatus.PREEMPTED, 0))
        wait_until(lambda: pool.explain("w-0").worker.attempt == 2)
        assert pool.status().problem
        assert not any("answers again" in event.message for event in pool.events(follow=False))
        manager.servicer.deaf = False
        wait_until(lambda: not pool.status().problem)
        assert sum("answers again" in event.message for event in pool.events(follow=False)) == 1


def test_a_code_that_is_not_retryable_halts_the_pool(manager: FaultyManager) -> None:
    manager.servicer.reply_faults = [grpc.StatusCode.INVALID_ARGUMENT]
    with Pool(PROFILES, manager=manager.table) as pool:
        pool.scale("w", 1)
        with pytest.raises(AutoscalerError, match="injected"):
            pool.wait_done(timeout=PATIENCE)
        assert pool.status().state == "halted"
    assert manager.servicer.asks == [[1]]
    assert not manager.backend.live


def test_a_newer_epoch_shuts_out_the_older_and_keeps_the_workers(manager: FaultyManager) -> None:
    with Pool(PROFILES, manager=manager.table) as pool, closing(ManagerClient(manager.endpoint)) as rival:
        profile(pool, 2)
        (application_id,) = manager.servicer.table.applications
        rival.register(Registration(application_id, "pool", 2, "rival"))
        with pytest.raises(AutoscalerError) as error:
            pool.wait_done(timeout=PATIENCE)
        assert error.value.reason is Reason.STALE_EPOCH
    assert len(manager.backend.live) == 2


def test_the_lease_ends_the_workers_and_the_pool_says_so(manager: FaultyManager) -> None:
    with Pool(PROFILES, manager={**manager.table, "lease": 1}) as pool:
        profile(pool, 2)
        manager.servicer.deaf = True
        with pytest.raises(AutoscalerError, match="ended this pool's application") as error:
            pool.wait_done(timeout=PATIENCE)
        assert error.value.reason is Reason.APPLICATION_ENDED
        wait_until(lambda: not manager.backend.live)
    assert len(manager.backend.started) == 2


def test_a_snapshot_may_exceed_the_limit_on_a_message(manager: FaultyManager) -> None:
    manager.backend.native_id = "x" * 4096
    count = 2 * MAX_MESSAGE_BYTES // 4096
    launch = Launch("w", ("work",))
    with closing(ManagerClient(manager.endpoint)) as client:
        session, _ = client.register(Registration("app", "pool", 1, "controller"))
        client.allocate(
            session, AllocateBatch(requests=[ContainerRequest(n + 1, launch, n, 1, 64) for n in range(count)])
        )
        update = next(iter(client.watch(session, 0, PATIENCE)))
    assert update.snapshot
    assert [report.id for report in update.containers] == list(range(1, count + 1))

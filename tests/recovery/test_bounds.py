"""Nothing in a state folder grows with the length of a run."""

from contextlib import closing

from autoscaler import Pool, Profile
from autoscaler.controller import event_log
from autoscaler.controller.store import sqlite
from autoscaler.core.state import idempotency
from tests.controller.resource_manager.faulty_manager import FaultyManager
from tests.recovery.harness import size_of
from tests.support.waiting import PATIENCE
from tests.support.workers import shell

MIB = 1024 * 1024
KEPT = 100


def test_the_store_its_log_and_the_history_stop_growing(tmp_path, monkeypatch):
    monkeypatch.setattr(event_log, "KEPT_EVENTS", KEPT)
    monkeypatch.setattr(sqlite, "KEPT_EVENTS", KEPT)
    monkeypatch.setattr(idempotency, "REMEMBERED_RECEIPTS", KEPT)
    state = tmp_path / "state"

    def run(rounds):
        with Pool({"etl": Profile("work")}, manager=manager.table, state_dir=state) as pool:
            for number in range(rounds):
                pool.scale("etl", 10 * (number % 2), request_id=f"{rounds}-{number}")
                pool.wait_ready(timeout=PATIENCE)
            gap, *kept = pool.events(follow=False)
            assert gap.kind == "gap" and KEPT <= len(kept) <= 2 * KEPT
            assert (state / "state.db-wal").stat().st_size < 5 * MIB
        return (state / "state.db").stat().st_size

    with closing(FaultyManager(tmp_path)) as manager:
        size = run(60)
        assert run(400) < 1.5 * size


def test_the_managers_folder_stays_bounded_across_managers(tmp_path, processes):
    profiles = {"etl": Profile(shell(f"head -c {2 * MIB} /dev/zero"), memory="64MiB", workers=12)}
    for _ in range(3):
        with Pool(profiles, manager={"log_limit": "1MiB"}, state_dir=tmp_path) as pool:
            pool.rerun("etl")
            pool.wait_done(timeout=PATIENCE)
    folder = tmp_path / "manager"
    assert 8 * MIB < size_of(folder / "logs") <= 16 * MIB
    assert size_of(folder) - size_of(folder / "logs") < MIB
    assert not list(folder.glob("*.manager"))

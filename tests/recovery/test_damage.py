"""A store that cannot be trusted is refused, and neither it nor the workers are touched."""

import shutil
import signal
import sqlite3
from contextlib import closing

import pytest

from autoscaler import AutoscalerError, Pool, Profile
from autoscaler.model.errors import Reason
from tests.controller.resource_manager.faulty_manager import FaultyManager
from tests.recovery.harness import contents, kill_manager, manager_pid, refusal
from tests.support.service import Service
from tests.support.waiting import PATIENCE

PROFILES = {"etl": Profile("work", workers=2)}
GARBAGE = b"garbage!" * 4096

STATEMENTS = {
    "newer": "PRAGMA user_version = 2",
    "another program's": "PRAGMA application_id = 7",
    "not JSON": "UPDATE workers SET data = '{'",
    "unknown field": """UPDATE workers SET data = '{"colour": 1}'""",
    "wrong type": """UPDATE workers SET data = '{"attempt": "one"}'""",
    "absurd index": "UPDATE workers SET number = 1000000000000 WHERE number = 1",
    "fractional index": "UPDATE workers SET number = 1.5 WHERE number = 1",
    "no profile": "DELETE FROM profiles",
    "no identity": "DELETE FROM pool",
    "no table": "DROP TABLE receipts",
    "bad event": "UPDATE events SET data = '[]'",
}
EDITS = {
    "garbage": lambda data: GARBAGE,
    "emptied": lambda data: b"",
    "truncated": lambda data: data[:5000],
    "garbage after the first page": lambda data: data[:4096] + GARBAGE[: len(data) - 4096],
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    with (
        closing(FaultyManager(folder)) as manager,
        Pool(PROFILES, manager=manager.table, state_dir=folder / "state") as pool,
    ):
        pool.wait_ready(timeout=PATIENCE)
    return folder / "state"


def copy_after(statement, sound, folder, log):
    """Copies the state and runs the statement. With `log`, the change is only in the WAL, as after a crash."""
    draft = shutil.copytree(sound, folder / "draft")
    with closing(sqlite3.connect(draft / "state.db", isolation_level=None)) as database:
        database.execute(statement)
        state = shutil.copytree(draft, folder / "state") if log else draft
    assert (state / "state.db-wal").exists() == bool(log)
    if log == "log without index":
        (state / "state.db-shm").unlink()
    return state


def refused(state):
    before = contents(state)
    with pytest.raises(AutoscalerError) as error:
        Pool(PROFILES, state_dir=state).status()
    assert error.value.reason is Reason.STATE_UNREADABLE
    assert contents(state) == before
    return str(error.value)


@pytest.mark.parametrize("log", ["", "log", "log without index"])
@pytest.mark.parametrize("damage", [*STATEMENTS, *EDITS])
def test_a_damaged_store_is_refused_and_left_as_it_is(sound, tmp_path, processes, damage, log):
    state = copy_after(STATEMENTS.get(damage, "UPDATE pool SET probes = 9"), sound, tmp_path, log)
    if damage in EDITS:
        (state / "state.db").write_bytes(EDITS[damage]((state / "state.db").read_bytes()))
    assert ("upgrade autoscaler" if damage == "newer" else "is damaged") in refused(state)


def test_a_log_of_garbage_is_not_taken_for_an_empty_one(sound, tmp_path, processes):
    state = copy_after("UPDATE pool SET probes = 9", sound, tmp_path, "log")
    (state / "state.db-wal").write_bytes(GARBAGE)
    assert "state.db-wal" in refused(state)


def test_a_log_without_its_database_is_refused(sound, tmp_path, processes):
    state = copy_after("UPDATE pool SET probes = 9", sound, tmp_path, "log")
    (state / "state.db").unlink()
    assert "missing" in refused(state)


def test_workers_outlast_a_refusal(tmp_path, witnesses):
    with Service(tmp_path, witnesses.pool_file(2)) as service:
        running = witnesses.exactly("etl-0", "etl-1")
        service.kill()
        database = service.state_dir / "state.db"
        good = database.read_bytes()
        database.write_bytes(GARBAGE)
        before = contents(service.state_dir)
        assert "is damaged" in refusal(service)
        assert contents(service.state_dir) == before

        database.write_bytes(good)
        service.start()
        assert witnesses.exactly("etl-0", "etl-1") == running


def delete_store(state_dir):
    for path in state_dir.glob("state.db*"):
        path.unlink()


def test_a_deleted_store_does_not_double_the_workers(tmp_path, witnesses):
    with Service(tmp_path, witnesses.pool_file(1, names=["old"])) as service:
        witnesses.running("old-0")
        service.kill()
        delete_store(service.state_dir)
        service.pool_file.write_text(witnesses.pool_file(1, names=["new"]))
        service.start()
        assert witnesses.exactly("new-0")


def test_a_backup_is_restored_once_the_manager_has_been_ended(tmp_path, witnesses):
    with Service(tmp_path, witnesses.pool_file(1)) as service:
        witnesses.running("etl-0")
        with (
            closing(sqlite3.connect(service.state_dir / "state.db")) as live,
            closing(sqlite3.connect(tmp_path / "backup.db")) as backup,
        ):
            live.backup(backup)
        service.kill()
        service.start()
        service.client.scale("etl", 2)
        witnesses.running("etl-1")
        service.kill()
        delete_store(service.state_dir)
        shutil.copy(tmp_path / "backup.db", service.state_dir / "state.db")

        assert f"kill {manager_pid(service.state_dir)}" in refusal(service)
        kill_manager(service.state_dir, signal.SIGTERM)
        service.start()
        assert witnesses.exactly("etl-0")[0].attempt == 2

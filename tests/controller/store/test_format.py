"""Format 1, written out. If this fails, old state would be misread: raise FORMAT_VERSION and migrate it.

A new field with a default needs no change here.
"""

import dataclasses
import json
import sqlite3
from contextlib import closing

import pytest

from autoscaler import Directive
from autoscaler.config.profile import InitialProfile, ResolvedProfile
from autoscaler.controller.store import codec
from autoscaler.controller.store.sqlite import open_store
from autoscaler.core.commands import Apply, Receipt, Remove, Rerun, UpdateProfiles
from autoscaler.core.state import idempotency
from autoscaler.core.state.ledger import Container, Gang, ProfileState, Rollout, StopReason, Worker
from autoscaler.model.events import Event
from autoscaler.model.protocol import ContainerState

SCHEMA = """
PRAGMA application_id = 1634952044;
PRAGMA user_version = 1;
CREATE TABLE pool (application_id TEXT, epoch INTEGER NOT NULL, last_container_id INTEGER NOT NULL, probes INTEGER);
CREATE TABLE profiles (name TEXT NOT NULL UNIQUE, data TEXT NOT NULL);
CREATE TABLE workers (profile TEXT, number INTEGER, data TEXT NOT NULL, PRIMARY KEY (profile, number)) WITHOUT ROWID;
CREATE TABLE receipts (key TEXT NOT NULL UNIQUE, data TEXT NOT NULL);
CREATE TABLE events (sequence INTEGER PRIMARY KEY, data TEXT NOT NULL);
INSERT INTO pool VALUES ('app', 4, 9, 0);
"""
SPEC = json.loads("""{
    "command": ["work"], "env": {"A": "b"}, "cwd": "/", "properties": {"c": "d"}, "memory": 64, "max_memory": 512,
    "memory_factor": 1.5, "heap_fraction": 0.5, "oom_exit_codes": [9], "cores": 2, "max_workers": 5, "indexed": true,
    "restart": "always", "max_failures": 3, "health": "running", "ready_after": 1, "start_timeout": 20,
    "allocation_timeout": 30, "grace": 4, "drain_timeout": 50, "health_path": "/up", "health_interval": 3,
    "unhealthy_timeout": 9, "min_healthy": 0.28, "max_surge": 0.5, "on_update_failure": "rollback",
    "constraints": ["node.id == a"], "per_node": true, "gang": "soft", "gang_timeout": 70,
    "files": ["/a#b"], "archives": ["/c.zip#d"], "image": "e:f", "resources": {"g/h": 2}}""")
STAFF = json.loads("""{
    "set_point": 1, "timestamp": 1000, "directive_digest": "ab", "expires_at": 99.5, "removed": true, "peak_mb": 70,
    "replacements": {"out_of_memory": 1}, "enabled": true, "version": 3, "last_version": 4, "stable_version": 2,
    "rollout": "paused", "rollout_failure": "why", "gang": "reserving", "gang_requested_at": 4.5,
    "learnt_memory": {}}""")
CONTAINER = json.loads("""{
    "id": 9, "memory_mb": 128, "requested_at": 1.5, "state": 2, "node": "a", "native_id": "77", "launched_at": 2.5,
    "running_at": 3.5, "became_ready": true, "busy": true, "drain_until": 60.5,
    "stop_reason": "scaled_down", "attempt": 3, "version": 2, "placeholder": true, "health_source": "http",
    "health_path": "/up", "address": "a:80", "constraints": ["node.id == a"]}""")
WORKER = json.loads("""{
    "hired": true, "attempt": 3, "last_container_id": 9, "enlarged_mb": 128, "done": true, "failure": "why",
    "failures": 2, "failure_times": [1.5], "quick_exits": 1, "retry_at": 8.5, "disfavored_node": "b",
    "last_exit": "how", "node": "a", "healing": true}""")
RECEIPT = {"profile": "etl", "set_point": 1, "timestamp": 1000, "repeated": True, "notes": ["note"]}
EVENT = json.loads("""{
    "sequence": 5, "time": 1.5, "kind": "exited", "message": "text", "profile": "etl", "worker": "etl-0", "attempt": 2,
    "node": "a", "memory_mb": 64, "set_point": 1, "cause": "out_of_memory", "exit_status": -104, "peak_mb": 70,
    "next_memory_mb": 128, "ready": true}""")


def test_a_store_of_format_1_is_read_with_nothing_lost(tmp_path):
    worker_row = {**WORKER, "container": CONTAINER, "predecessor": {**CONTAINER, "id": 8}}
    receipt_row = {"digest": "cd", "receipts": [RECEIPT]}
    specs = dict.fromkeys(("spec", "file_spec", "stable_spec"), SPEC)
    with closing(sqlite3.connect(tmp_path / "state.db", isolation_level=None)) as database:
        database.executescript(SCHEMA)
        database.execute("INSERT INTO profiles VALUES ('etl', ?)", [json.dumps(STAFF | specs)])
        database.execute("INSERT INTO workers VALUES ('etl', 0, ?)", [json.dumps(worker_row)])
        database.execute("INSERT INTO receipts VALUES ('request first', ?)", [json.dumps(receipt_row)])
        database.execute("INSERT INTO events VALUES (5, ?)", [json.dumps(EVENT)])
    with closing(open_store(tmp_path, "pool")) as store:
        assert store.begin_epoch("other") == ("app", 5)
        saved, (event,) = store.load(), store.load_events()

    profile = saved.ledger.find("etl")
    written = json.loads(codec.encode_profile(profile))
    for key in specs:
        assert written.pop(key).items() >= SPEC.items()
    assert written == STAFF
    assert json.loads(codec.encode_worker(profile.workers[0])) == worker_row
    assert json.loads(codec.encode_cached_result(saved.idempotency[idempotency.request_key("first")])) == receipt_row
    assert json.loads(codec.encode_event(event)) == EVENT
    assert (saved.ledger.last_container_id, saved.last_sequence) == (9, 5)


@pytest.mark.parametrize(
    ("record", "stored", "defaults"),
    [
        (
            ProfileState("etl", ResolvedProfile()),
            STAFF,
            [0, -1, "", None, False, 0, {}, False, 1, 1, 1, "", "", "", 0, {}],
        ),
        (Worker(None, 0), WORKER, [False, 0, 0, 0, False, "", 0, (), 0, None, "", "", "", False]),
        (
            Container(1, 2, 3),
            CONTAINER,
            [1, 2, 3, 1, "", "", None, None, False, None, None, None, 0, 1, False, "running", "", "", ()],
        ),
        (Receipt("etl", 1), RECEIPT, ["etl", 1, None, False, ()]),
        (Event(1, 2, "kind", "text"), EVENT, [1, 2, "kind", "text", *[None] * 11]),
    ],
    ids=lambda value: type(value).__name__ if dataclasses.is_dataclass(value) else "",
)
def test_a_field_that_is_left_out_keeps_its_meaning(record, stored, defaults):
    assert [getattr(record, name) for name in stored] == defaults


def test_stored_codes_keep_their_meaning():
    assert [ContainerState(number).name for number in (1, 2, 3)] == ["REQUESTED", "STARTING", "RUNNING"]
    assert set(StopReason) >= {"scaled_down", "pool_stopped", "start_timeout", "allocation_timeout", "unhealthy"}
    assert set(StopReason) >= {"updated", "node_changed", "gang_timeout"}
    assert set(Rollout) >= {"", "rolling", "paused", "rolling_back", "rolled_back"}
    assert set(Gang) >= {"", "queued", "reserving", "formed", "timed_out", "failed"}


def test_a_retry_is_still_known_for_one_after_an_upgrade():
    directive = Directive.parse("1000.big=2,etl+(memory=1GiB)")
    assert idempotency.directive_key("big", 1000) == "directive 1000 big"
    digests = [idempotency.command_digest(each) for each in (Apply((directive,)), Rerun("etl"), Remove("etl"))]
    assert digests == ["d63047e7ea2b6f857a10d13d", "97b1e15d5fc9976535aa825d", "6a61d0593dae4b9addc4828a"]


def test_an_updates_digest_outlasts_a_new_key_and_ignores_the_order_of_tables():
    @dataclasses.dataclass(frozen=True, slots=True)
    class LaterSpec(ResolvedProfile):
        added: str = ""

    def digest(kind, **fields):
        return idempotency.command_digest(UpdateProfiles({"etl": InitialProfile(kind(("work",), memory=64, **fields))}))

    assert digest(ResolvedProfile, env={"A": "1", "B": "2"}) == "85341b9b9213b50824c2fb4b"
    assert digest(LaterSpec, env={"B": "2", "A": "1"}) == "85341b9b9213b50824c2fb4b"
    assert digest(ResolvedProfile, env={"A": "2", "B": "1"}) != "85341b9b9213b50824c2fb4b"

"""A pool's state in an SQLite database."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice

from autoscaler.controller.event_log import KEPT_EVENTS
from autoscaler.controller.store import codec
from autoscaler.controller.store.base import Identity
from autoscaler.core.state.effects import Effects
from autoscaler.core.workforce import Saved
from autoscaler.model.errors import AutoscalerError, Reason
from autoscaler.model.events import Event
from autoscaler.model.limits import MAX_WORKERS

FORMAT_VERSION = 1
FILE_KIND = int.from_bytes(b"ascl")

_ROWS_IN_A_STATEMENT = 100

SCHEMA = f"""
PRAGMA application_id = {FILE_KIND};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE pool (application_id TEXT, epoch INTEGER NOT NULL, last_container_id INTEGER NOT NULL, probes INTEGER);
CREATE TABLE profiles (name TEXT NOT NULL UNIQUE, data TEXT NOT NULL);
CREATE TABLE workers (profile TEXT, number INTEGER, data TEXT NOT NULL, PRIMARY KEY (profile, number)) WITHOUT ROWID;
CREATE TABLE receipts (key TEXT NOT NULL UNIQUE, data TEXT NOT NULL);
CREATE TABLE events (sequence INTEGER PRIMARY KEY, data TEXT NOT NULL);
INSERT INTO pool VALUES (NULL, 0, 0, 0);
"""


class SqliteStore:
    """Takes a connection in autocommit mode to a database that has the schema. `name` is for messages."""

    def __init__(self, database: sqlite3.Connection, name: str, after_close: Callable[[], None] | None = None) -> None:
        self._database = database
        self._name = name
        self._after_close = after_close
        self._last_container_id = 0
        self._unclaimed: Saved | None = None

    def preload(self, saved: Saved) -> None:
        """Spares the next `load` its work, with what another connection has just read of this database."""
        self._unclaimed, self._last_container_id = saved, saved.ledger.last_container_id

    def begin_epoch(self, new_application_id: str) -> Identity:
        with self._transaction() as database:
            database.execute(
                "UPDATE pool SET epoch = epoch + 1, application_id = coalesce(application_id, ?)", (new_application_id,)
            )
            return Identity(*database.execute("SELECT application_id, epoch FROM pool").fetchone())

    def load(self) -> Saved:
        if saved := self._unclaimed:
            self._unclaimed = None
            return saved
        saved, query = Saved(), self._database.execute
        ledger = saved.ledger
        with self._reading():
            (self._last_container_id,) = query("SELECT last_container_id FROM pool").fetchone()
            ledger.last_container_id = self._last_container_id
            (saved.last_sequence,) = query("SELECT coalesce(max(sequence), 0) FROM events").fetchone()
            for name, data in query("SELECT name, data FROM profiles ORDER BY rowid"):
                ledger.add(codec.decode_staff(name, data))
            for name, index, data in query("SELECT profile, number, data FROM workers ORDER BY profile, number"):
                staff = ledger.profiles.get(name) or ledger.removed[name]
                # Workers that are leaving hold their indexes, so the highest can pass the limit on set points.
                if not (isinstance(index, int) and 0 <= index < 10 * MAX_WORKERS):
                    raise ValueError(f"{name} has a worker numbered {index}")
                while len(staff.workers) < index:
                    staff.place(len(staff.workers))
                staff.add(codec.decode_worker(staff, index, data))
            for key, data in query("SELECT key, data FROM receipts ORDER BY rowid"):
                saved.book[key] = codec.decode_remembered(data)
        return saved

    def load_events(self) -> list[Event]:
        with self._reading():
            stored = self._database.execute("SELECT data FROM events ORDER BY sequence")
            return [codec.decode_event(data) for (data,) in stored]

    def commit(self, effects: Effects) -> None:
        ids_advanced = effects.last_container_id != self._last_container_id
        if not (
            effects.changed_workers
            or effects.changed_staff
            or effects.changed_receipts
            or effects.forgotten_profiles
            or effects.events
            or ids_advanced
        ):
            return
        self._unclaimed = None
        with self._transaction() as database:
            if ids_advanced:
                database.execute("UPDATE pool SET last_container_id = ?", (effects.last_container_id,))
            _write_ledger(database, effects)
            _write_receipts(database, effects)
            _write_events(database, effects.events[-KEPT_EVENTS:])
        self._last_container_id = effects.last_container_id

    def probe(self) -> None:
        with self._transaction() as database:
            database.execute("UPDATE pool SET probes = probes + 1")

    def close(self) -> None:
        self._database.close()
        if self._after_close:
            self._after_close()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            self._database.execute("BEGIN IMMEDIATE")
            yield self._database
            self._database.execute("COMMIT")
        except BaseException as error:
            with suppress(sqlite3.Error):  # SQLite may have rolled back by itself.
                self._database.execute("ROLLBACK")
            if isinstance(error, sqlite3.Error):
                raise unwritable(self._name, error) from None
            raise

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, ValueError, TypeError, LookupError, AttributeError) as error:
            raise damaged(self._name, str(error)) from None


def _write_ledger(database: sqlite3.Connection, effects: Effects) -> None:
    # First, since a forgotten name may have been defined again in the same step.
    for name in effects.forgotten_profiles:
        database.execute("DELETE FROM profiles WHERE name = ?", (name,))
        database.execute("DELETE FROM workers WHERE profile = ?", (name,))
    database.executemany(
        "INSERT INTO profiles VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET data = excluded.data",
        ((staff.name, codec.encode_staff(staff)) for staff in effects.changed_staff),
    )
    workers = ((worker.staff.name, worker.index, codec.encode_worker(worker)) for worker in effects.changed_workers)
    _insert(database, "INSERT OR REPLACE INTO workers", workers)


def _write_receipts(database: sqlite3.Connection, effects: Effects) -> None:
    for key, entry in effects.changed_receipts.items():
        if entry is None:
            database.execute("DELETE FROM receipts WHERE key = ?", (key,))
        else:
            database.execute("INSERT OR REPLACE INTO receipts VALUES (?, ?)", (key, codec.encode_remembered(entry)))


def _write_events(database: sqlite3.Connection, events: list[Event]) -> None:
    if events:
        database.execute("DELETE FROM events WHERE sequence <= ?", (events[-1].sequence - KEPT_EVENTS,))
        _insert(database, "INSERT INTO events", ((event.sequence, codec.encode_event(event)) for event in events))


def _insert(database: sqlite3.Connection, into: str, values: Iterator[tuple[object, ...]]) -> None:
    """Many rows to a statement, since after each statement this thread must queue for the interpreter again."""
    while batch := list(islice(values, _ROWS_IN_A_STATEMENT)):
        row = f"({','.join('?' * len(batch[0]))})"
        if len(batch) == _ROWS_IN_A_STATEMENT:
            database.execute(f"{into} VALUES {','.join([row] * len(batch))}", list(chain.from_iterable(batch)))
        else:  # A statement for every length would each have to be compiled.
            database.executemany(f"{into} VALUES {row}", batch)


def unwritable(name: str, cause: object) -> AutoscalerError:
    return AutoscalerError(
        f"cannot write the state in {name}: {cause}; free some space there. "
        "Running workers are kept, and changes are refused until then",
        Reason.STATE_UNWRITABLE,
    )


def damaged(name: str, cause: str) -> AutoscalerError:
    return AutoscalerError(
        f"the state in {name} is damaged ({cause}) and was left as it is; "
        "restore it from a backup, or use a new state folder",
        Reason.STATE_UNREADABLE,
    )

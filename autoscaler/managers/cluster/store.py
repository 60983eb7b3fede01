"""Stores the manager's applications and containers in SQLite, so that the next manager can adopt them."""

from __future__ import annotations

import json
import logging
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from autoscaler.managers.cluster.handles import ApplicationRecord, ContainerHandle
from autoscaler.model.errors import AutoscalerError, Reason
from autoscaler.model.protocol import (
    ContainerExit,
    ContainerRequest,
    ContainerState,
    ContainerStatus,
    Launch,
    Outcome,
    Registration,
    Shipment,
)

FORMAT_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE tenants (id TEXT PRIMARY KEY, data TEXT NOT NULL);
CREATE TABLE slots (tenant TEXT, id INTEGER, data TEXT NOT NULL, PRIMARY KEY (tenant, id));
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_SLOT_FIELDS = ("notes", "stop_status", "kill_at", "attempted", "start_due", "removed")

log = logging.getLogger(__name__)


class ClusterStore:
    """The database of one cluster manager. Each `put_` method returns whether it succeeded.

    A write survives a crash of the process, but perhaps not a power cut. A container whose row is lost is replaced.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.failure = ""
        """Why the last write failed; empty if it succeeded."""
        try:
            path.touch(0o600)
            self._db = sqlite3.connect(path, isolation_level=None)
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise AutoscalerError(f"{path} was written by a newer release; upgrade", Reason.STATE_UNREADABLE)
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
            if not version:
                self._db.executescript(_SCHEMA)
        except (OSError, sqlite3.Error) as error:
            raise self._unreadable(error) from None

    def load(self) -> Iterator[tuple[ApplicationRecord, list[ContainerHandle]]]:
        try:
            for tenant_id, data in self._db.execute("SELECT id, data FROM tenants").fetchall():
                rows = self._db.execute("SELECT id, data FROM slots WHERE tenant = ? ORDER BY id", (tenant_id,))
                yield _application(json.loads(data)), [_handle(slot_id, json.loads(text)) for slot_id, text in rows]
        except (sqlite3.Error, ValueError, TypeError, KeyError, AttributeError) as error:
            raise self._unreadable(error) from None

    def put_application(self, application: ApplicationRecord) -> bool:
        data = {
            "registration": asdict(application.registration),
            "notes": application.notes,
            "outcome": application.outcome,
        }
        return self._write("INSERT OR REPLACE INTO tenants VALUES (?, ?)", application.id, json.dumps(data))

    def put_container(self, application: ApplicationRecord, handle: ContainerHandle) -> bool:
        data = {name: getattr(handle, name) for name in (*_SLOT_FIELDS, "request", "report", "exit")}
        text = json.dumps(data, default=_plain)
        return self._write("INSERT OR REPLACE INTO slots VALUES (?, ?, ?)", application.id, handle.id, text)

    def drop_container(self, application: ApplicationRecord, handle: ContainerHandle) -> None:
        self._write("DELETE FROM slots WHERE tenant = ? AND id = ?", application.id, handle.id)

    def drop_application(self, application: ApplicationRecord) -> None:
        if self._write("DELETE FROM slots WHERE tenant = ?", application.id):
            self._write("DELETE FROM tenants WHERE id = ?", application.id)

    def close(self) -> None:
        """Closes the database, and deletes its file if it holds no application."""
        is_empty = False
        with suppress(sqlite3.Error):
            is_empty = not self._db.execute("SELECT 1 FROM tenants").fetchone()
        self._db.close()
        if is_empty:
            self._path.unlink(missing_ok=True)

    def _write(self, statement: str, *parameters: object) -> bool:
        try:
            self._db.execute(statement, parameters)
        except sqlite3.Error as error:
            failure = f"cannot write {self._path}: {error}"
            if failure != self.failure:
                log.error("%s", failure)
            self.failure = failure
        else:
            self.failure = ""
        return not self.failure

    def _unreadable(self, error: Exception) -> AutoscalerError:
        return AutoscalerError(
            f"cannot read the manager's records in {self._path} ({error}); "
            "if the file is damaged, end its applications with the cluster's own tools, and delete it",
            Reason.STATE_UNREADABLE,
        )


def _plain(value: Any) -> dict[str, Any]:
    return (
        dict(value) if isinstance(value, Mapping) else {each.name: getattr(value, each.name) for each in fields(value)}
    )


def _application(data: dict[str, Any]) -> ApplicationRecord:
    return ApplicationRecord(
        Registration(**data["registration"]), data["notes"], data["outcome"] and Outcome(data["outcome"])
    )


def _handle(slot_id: int, data: dict[str, Any]) -> ContainerHandle:
    request, report = data["request"], data["report"]
    launch: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in request["launch"].items()
    }
    launch["shipments"] = tuple(Shipment(**each) for each in launch["shipments"])
    return ContainerHandle(
        slot_id,
        ContainerRequest(**request | {"launch": Launch(**launch)}),
        ContainerStatus(**report | {"state": ContainerState(report["state"]), "exit": _exit(report["exit"])}),
        submitted=data["attempted"],
        exit=_exit(data["exit"]),
        **{name: data[name] for name in _SLOT_FIELDS},
    )


def _exit(data: dict[str, Any] | None) -> ContainerExit | None:
    return ContainerExit(**data) if data else None

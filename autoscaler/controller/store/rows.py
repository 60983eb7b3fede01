"""The stored form of the controller's state. Each row is one of these structs as JSON, less its default values.

A new field with a default needs no migration. Renaming a field, or changing a default, needs one.
"""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from autoscaler.core.state.ledger import StopReason
from autoscaler.model.protocol import ContainerState

COMPLETED = "finished"
"""The `last_exit` that stands for an attempt that completed, whatever words a message uses for that."""


class Row(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """A row's fields have the names of the attributes that they store."""


class ContainerRow(Row):
    """A `Container`. Its health is not stored, since after a restart it is unknown."""

    id: int
    memory_mb: int
    requested_at: float
    state: ContainerState = ContainerState.REQUESTED
    node: str = ""
    native_id: str = ""
    launched_at: float | None = None
    running_at: float | None = None
    resumed_at: float | None = None
    became_ready: bool = False
    busy: bool | None = None
    worked: bool = False
    listens: bool = False
    drain_until: float | None = None
    stop_reason: StopReason | None = None
    attempt: int = 0
    version: int = 1
    placeholder: bool = False
    health_source: str = "running"
    health_path: str = ""
    constraints: tuple[str, ...] = ()
    address: str = ""
    may_be_busy: bool = False


class WorkerRow(Row):
    """A `Worker`. Its profile and index are the row's key."""

    hired: bool = False
    attempt: int = 0
    container: ContainerRow | None = None
    last_container_id: int = 0
    enlarged_mb: int = 0
    done: bool = False
    failure: str = ""
    failures: int = 0
    failure_times: tuple[float, ...] = ()
    quick_exits: int = 0
    retry_at: float | None = None
    disfavored_node: str = ""
    last_exit: str = ""
    predecessor: ContainerRow | None = None
    node: str = ""
    healing: bool = False


class ProfileRow(Row):
    """A `ProfileState`, less its indexes. Its name is the row's key.

    A spec is a table of every profile key, so that it keeps its meaning if a key's default changes.
    """

    spec: dict[str, Any]
    replacements: dict[str, int]
    learnt_memory: dict[str, Any]
    set_point: int = 0
    timestamp: int = -1
    directive_digest: str = ""
    expires_at: float | None = None
    removed: bool = False
    file_spec: dict[str, Any] | None = None
    enabled: bool = False
    paced: bool = False
    version: int = 1
    last_version: int = 1
    stable_version: int = 1
    stable_spec: dict[str, Any] | None = None
    rollout: str = ""
    rollout_failure: str = ""
    gang: str = ""
    gang_requested_at: float = 0.0
    peak_mb: int = 0


class ReceiptRow(Row):
    profile: str
    set_point: int
    timestamp: int | None = None
    repeated: bool = False
    notes: tuple[str, ...] = ()


class CachedResultRow(Row):
    digest: str
    receipts: list[ReceiptRow]


class EventRow(Row):
    sequence: int
    time: float
    kind: str
    message: str
    profile: str | None = None
    worker: str | None = None
    attempt: int | None = None
    node: str | None = None
    memory_mb: int | None = None
    set_point: int | None = None
    cause: str | None = None
    exit_status: int | None = None
    peak_mb: int | None = None
    next_memory_mb: int | None = None
    ready: bool | None = None

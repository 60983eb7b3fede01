"""The stored form of the core's records: JSON by field name, leaving out what has its default.

So a new field with a default needs no migration; renaming a field, or changing a default, needs one.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from autoscaler.core.commands import Receipt
from autoscaler.core.events import Event
from autoscaler.core.ledger import Container, Staff, StopReason, Worker
from autoscaler.core.profile import Spec
from autoscaler.core.receipts import Remembered
from autoscaler.core.resources import ContainerState

_dumps = json.JSONEncoder(separators=(",", ":")).encode


def _reader(record_type: Any, *, leave_out: tuple[str, ...] = ()) -> Callable[[object], dict[str, Any]]:
    fields = [field for field in dataclasses.fields(record_type) if field.name not in leave_out]
    names, defaults = [field.name for field in fields], [field.default for field in fields]
    values = attrgetter(*names)
    return lambda record: {
        name: value for name, value, default in zip(names, values(record), defaults, strict=True) if value != default
    }


_staff_fields = _reader(Staff, leave_out=("name", "spec", "workers", "states", "counts", "failed"))
_worker_fields = _reader(Worker, leave_out=("staff", "index", "container"))
_container_fields = _reader(Container, leave_out=("waiting_for",))
_event_fields = _reader(Event)
_receipt_fields = _reader(Receipt)


def encode_staff(staff: Staff) -> str:
    # In full, so that a stored profile keeps its meaning if a default changes.
    return _dumps({**_staff_fields(staff), "spec": dataclasses.asdict(staff.spec)})


def decode_staff(name: str, row: str) -> Staff:
    fields = json.loads(row)
    return Staff(name, Spec(**_with_tuples(fields.pop("spec"))), **fields)


def encode_worker(worker: Worker) -> str:
    fields = _worker_fields(worker)
    if worker.container:
        fields["container"] = _container_fields(worker.container)
    return _dumps(fields)


def decode_worker(staff: Staff, index: int, row: str) -> Worker:
    fields = _with_tuples(json.loads(row))
    if "container" in fields:
        container = fields["container"] = Container(**fields["container"])
        container.state = ContainerState(container.state)
        container.stop_reason = container.stop_reason and StopReason(container.stop_reason)
    return Worker(staff, index, **fields)


def encode_remembered(entry: Remembered) -> str:
    return _dumps({"digest": entry.digest, "receipts": [_receipt_fields(each) for each in entry.receipts]})


def decode_remembered(row: str) -> Remembered:
    fields = json.loads(row)
    return Remembered(fields["digest"], [Receipt(**_with_tuples(each)) for each in fields["receipts"]])


def encode_event(event: Event) -> str:
    return _dumps(_event_fields(event))


def decode_event(row: str) -> Event:
    return Event(**json.loads(row))


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}

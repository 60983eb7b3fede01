"""The stored form of the core's records: JSON by field name, leaving out what has its default.

So a new field with a default needs no migration; renaming a field, or changing a default, needs one.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from functools import cache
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


# What a repr leaves out is derived. Health is not stored, since after a restart it is unknown.
_DERIVED = tuple(field.name for field in dataclasses.fields(Staff) if not field.repr)
_SPECS = ("spec", "file_spec", "stable_spec")
_CONTAINERS = ("container", "predecessor")
_staff_fields = _reader(Staff, leave_out=("name", *_SPECS, *_DERIVED))
_worker_fields = _reader(Worker, leave_out=("staff", "index", *_CONTAINERS))
_PASSING = ("waiting_for", "healthy", "unhealthy_since", "overdue", "idle_since", "may_be_busy")
_container_fields = _reader(Container, leave_out=_PASSING)
_event_fields = _reader(Event)
_receipt_fields = _reader(Receipt)


def encode_staff(staff: Staff) -> str:
    # In full, so that a stored profile keeps its meaning if a default changes.
    specs = {key: _spec_fields(spec) for key in _SPECS if (spec := getattr(staff, key))}
    return _dumps({**_staff_fields(staff), **specs})


def _spec_fields(spec: Spec) -> dict[str, Any]:
    return {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec)}


def decode_staff(name: str, row: str) -> Staff:
    fields = _checked(Staff, json.loads(row))
    for key in fields.keys() & _SPECS:
        fields[key] = Spec(**_checked(Spec, fields[key]))
    return Staff(name, **fields)


def encode_worker(worker: Worker) -> str:
    containers = {key: _container_fields(each) for key in _CONTAINERS if (each := getattr(worker, key))}
    return _dumps(_worker_fields(worker) | containers)


def decode_worker(staff: Staff, index: int, row: str) -> Worker:
    fields = _checked(Worker, json.loads(row))
    for key in fields.keys() & _CONTAINERS:
        container = fields[key] = Container(**_checked(Container, fields[key]))
        container.state = ContainerState(container.state)
        container.stop_reason = container.stop_reason and StopReason(container.stop_reason)
    return Worker(staff, index, **fields)


def encode_remembered(entry: Remembered) -> str:
    return _dumps({"digest": entry.digest, "receipts": [_receipt_fields(each) for each in entry.receipts]})


def decode_remembered(row: str) -> Remembered:
    fields = json.loads(row)
    return Remembered(fields["digest"], [Receipt(**_checked(Receipt, each)) for each in fields["receipts"]])


def encode_event(event: Event) -> str:
    return _dumps(_event_fields(event))


def decode_event(row: str) -> Event:
    return Event(**_checked(Event, json.loads(row)))


@cache
def _plain_types(record_type: Any) -> dict[str, tuple[type, ...]]:
    """Those of the fields that hold a number or a text. Annotations are strings here."""
    known: dict[str, tuple[type, ...]] = {"str": (str,), "None": (type(None),)}
    known |= dict.fromkeys(("int", "float", "bool"), (int, float))
    unions = {field.name: str(field.type).split(" | ") for field in dataclasses.fields(record_type)}
    return {
        name: tuple(each for part in parts for each in known[part])
        for name, parts in unions.items()
        if known.keys() >= set(parts)
    }


def _checked(record_type: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """A value of the wrong type is refused now, since later it would end the loop."""
    types = _plain_types(record_type)
    for name, value in fields.items():
        if not isinstance(value, types.get(name, object)):
            raise TypeError(f"{name} has a value of the wrong type")
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}

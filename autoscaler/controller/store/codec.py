"""The stored form of the core's records: JSON by field name, which may leave out what has its default.

So a new field with a default needs no migration; renaming a field, or changing a default, needs one.
"""

from __future__ import annotations

import dataclasses
import json
from functools import cache, reduce
from operator import attrgetter, or_
from typing import Any

import msgspec
from msgspec.structs import asdict, astuple

from autoscaler.config.profile import ResolvedProfile
from autoscaler.core.commands import Receipt
from autoscaler.core.state.idempotency import CachedResult
from autoscaler.core.state.ledger import Container, ProfileState, StopReason, Worker
from autoscaler.model.events import Event
from autoscaler.model.protocol import ContainerState

_dumps = json.JSONEncoder(separators=(",", ":"), default=asdict).encode


@cache
def _plain_types(record_type: Any) -> dict[str, tuple[type, ...]]:
    """Those of the fields that hold a number or a text. Annotations are strings here."""
    known: dict[str, tuple[type, ...]] = {"str": (str,), "None": (type(None),)}
    known |= dict.fromkeys(("int", "float", "bool"), (int, float, bool))
    unions = {field.name: str(field.type).split(" | ") for field in dataclasses.fields(record_type)}
    return {
        name: tuple(each for part in parts for each in known[part])
        for name, parts in unions.items()
        if known.keys() >= set(parts)
    }


class _Form:
    """Mirrors a record that comes in great numbers as a struct, which msgspec writes and checks many times faster.

    What it leaves out must come first or last in the record, so that the rest can be passed by position.
    """

    def __init__(self, record_type: Any, leave_out: tuple[str, ...] = (), **types: Any) -> None:
        types = {name: reduce(or_, each) for name, each in _plain_types(record_type).items()} | types
        stored = [field for field in dataclasses.fields(record_type) if field.name not in leave_out]
        fields = [
            (
                field.name,
                types.get(field.name, tuple if field.default == () else Any),
                msgspec.NODEFAULT if field.default is dataclasses.MISSING else field.default,
            )
            for field in stored
        ]
        self.struct: Any = msgspec.defstruct(
            record_type.__name__, fields, omit_defaults=True, forbid_unknown_fields=True, gc=False
        )
        self._values = attrgetter(*(field.name for field in stored))
        self._decode = msgspec.json.Decoder(self.struct).decode

    def mirror(self, record: object) -> Any:
        return self.struct(*self._values(record))

    def read(self, row: str) -> Any:
        try:
            return self._decode(row)
        except msgspec.DecodeError:
            return msgspec.convert(json.loads(row), self.struct)


def _write(struct: object) -> str:
    try:
        return msgspec.json.encode(struct).decode()
    except (UnicodeEncodeError, TypeError):
        # msgspec takes no subclass of str, and no text that is not Unicode, as a path may be.
        return _dumps(struct)


# Health is not stored, since after a restart it is unknown.
_PASSING = ("waiting_for", "healthy", "unhealthy_since", "overdue", "idle_since")
_CONTAINER = _Form(Container, _PASSING, state=ContainerState, stop_reason=StopReason | None)
_WORKER = _Form(Worker, ("profile", "index"), container=_CONTAINER.struct | None, predecessor=_CONTAINER.struct | None)
_EVENT = _Form(Event)
_SPECS = ("spec", "file_spec", "stable_spec")
_SPEC_KEYS = [field.name for field in dataclasses.fields(ResolvedProfile)]
_spec_values = attrgetter(*_SPEC_KEYS)


@cache
def _defaults(record_type: Any) -> dict[str, Any]:
    """What a repr leaves out is derived."""
    return {field.name: field.default for field in dataclasses.fields(record_type) if field.repr}


def _changed_fields(record: Any) -> dict[str, Any]:
    defaults = _defaults(record.__class__)
    return {name: value for name, default in defaults.items() if (value := getattr(record, name)) != default}


def encode_profile(profile: ProfileState) -> str:
    # In full, so that a stored profile keeps its meaning if a default changes.
    specs = {
        key: dict(zip(_SPEC_KEYS, _spec_values(spec), strict=True)) for key in _SPECS if (spec := getattr(profile, key))
    }
    fields = _changed_fields(profile) | specs
    del fields["name"]
    return _write(fields)


def decode_profile(name: str, row: str) -> ProfileState:
    fields = _checked(ProfileState, json.loads(row))
    for key in fields.keys() & _SPECS:
        fields[key] = ResolvedProfile(**_checked(ResolvedProfile, fields[key]))
    return ProfileState(name, **fields)


def encode_worker(worker: Worker) -> str:
    row = _WORKER.mirror(worker)
    row.container = worker.container and _CONTAINER.mirror(worker.container)
    row.predecessor = worker.predecessor and _CONTAINER.mirror(worker.predecessor)
    return _write(row)


def decode_worker(profile: ProfileState, index: int, row: str) -> Worker:
    stored = _WORKER.read(row)
    worker = Worker(profile, index, *astuple(stored))
    worker.container = stored.container and Container(*astuple(stored.container))
    worker.predecessor = stored.predecessor and Container(*astuple(stored.predecessor))
    return worker


def encode_cached_result(entry: CachedResult) -> str:
    return _write({"digest": entry.digest, "receipts": [_changed_fields(each) for each in entry.receipts]})


def decode_cached_result(row: str) -> CachedResult:
    fields = json.loads(row)
    return CachedResult(fields["digest"], [Receipt(**_checked(Receipt, each)) for each in fields["receipts"]])


def encode_event(event: Event) -> str:
    return _write(_EVENT.mirror(event))


def decode_event(row: str) -> Event:
    return Event(*astuple(_EVENT.read(row)))


def _checked(record_type: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """A value of the wrong type is refused now, since later it would end the loop."""
    types = _plain_types(record_type)
    for name, value in fields.items():
        if not isinstance(value, types.get(name, object)):
            raise TypeError(f"{name} has a value of the wrong type")
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}

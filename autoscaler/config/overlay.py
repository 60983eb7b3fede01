"""Derives a profile from a basis and a directive's overlay."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from autoscaler.config import parsers
from autoscaler.config.profile import PROFILE_READERS, SPEC_READERS, TABLE_KEYS, Spec
from autoscaler.model.errors import InvalidInput, nearest

_ALIASES = {"gobblin.yarn.container.memory.mbs": "memory", "gobblin.yarn.container.cores": "cores"}
_PREFIXED_TABLES = ("env", "resources")


def with_overlay(basis: Spec, add: Iterable[tuple[str, str]], remove: Iterable[str], path: str) -> Spec:
    spec = _without(basis, remove)
    settings: dict[str, Any] = {}
    for key, value in add:
        key = _ALIASES.get(key, key)
        if key in SPEC_READERS:
            settings[key] = value
        elif key in PROFILE_READERS:
            raise InvalidInput(f"{path}.{key}: the directive itself gives this, so leave it out of the overlay")
        else:
            table, entry = _table_entry(key)
            if not isinstance(settings.setdefault(table, {}), dict):
                break  # The reader names the mistake.
            settings[table][entry] = value
    spec = spec.derive(parsers.read_table(settings, SPEC_READERS, path))
    spec.check(path)
    return spec


def misspelling_warnings(keys: Iterable[str]) -> list[str]:
    """A misspelt field is a valid free property, so it can only be pointed out."""
    warnings = []
    for key in dict.fromkeys(keys):
        if key in SPEC_READERS or key in _ALIASES or _table_entry(key)[0] != "properties":
            continue
        head, dot, rest = key.partition(".")
        if dot and (table := nearest(head, ["env"], cutoff=0.66) or nearest(head, ["resources"], cutoff=0.8)):
            field: str | None = f"{table}.{rest}"
        else:
            field = nearest(key, SPEC_READERS, cutoff=0.8) or nearest(key, _ALIASES, cutoff=0.93)
        if field:
            warnings.append(f"{key!r} is taken as a free property; did you mean {field!r}?")
    return warnings


def _without(basis: Spec, keys: Iterable[str]) -> Spec:
    """A removed field goes back to its default."""
    defaults = Spec()
    changes: dict[str, Any] = {key: dict(getattr(basis, key)) for key in TABLE_KEYS}
    for key in keys:
        key = _ALIASES.get(key, key)
        if key in SPEC_READERS:
            changes[key] = getattr(defaults, key)
        else:
            table, entry = _table_entry(key)
            changes[table].pop(entry, None)
    return dataclasses.replace(basis, **changes)


def _table_entry(key: str) -> tuple[str, str]:
    table, dot, entry = key.partition(".")
    return (table, entry) if dot and table in _PREFIXED_TABLES else ("properties", key)

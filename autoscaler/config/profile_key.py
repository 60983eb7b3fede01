"""The declaration of one profile key. `ResolvedProfile` declares each of its fields with `key`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar, cast

from autoscaler.config.parsers import Reader
from autoscaler.config.units import format_duration, format_size
from autoscaler.model.protocol import Capability

_Value = TypeVar("_Value")


class Unit(Enum):
    """The unit in which a parsed value is held."""

    NONE = ""
    MIB = "MiB"
    SECONDS = "seconds"

    def format(self, value: Any) -> str:
        """Returns a value as a user would write it."""
        if self is Unit.MIB:
            return format_size(value)
        return format_duration(value) if self is Unit.SECONDS else str(value)


@dataclass(frozen=True, slots=True)
class ProfileKey:
    """All that the pool knows about a profile key, apart from what the key does."""

    default: Any
    read: Reader
    restarts: bool | Callable[[Any], bool]
    """Whether a change needs new containers, and so a rollout. A function decides this from the profile."""
    unit: Unit = Unit.NONE
    needs: Capability | None = None
    """The capability that a manager must have once the key differs from its default."""
    needed_for: Collection[object] = ()
    """If given, only these values need the capability."""

    @property
    def is_table(self) -> bool:
        """Whether the value is a table, which a derived profile merges with its basis entry by entry."""
        return isinstance(self.default, dict)

    def restarts_workers_of(self, profile: object) -> bool:
        return self.restarts(profile) if callable(self.restarts) else self.restarts

    def capability_for(self, value: object) -> Capability | None:
        needed = value in self.needed_for if self.needed_for else value != self.default
        return self.needs if needed else None


def key(
    default: _Value,
    read: Reader,
    *,
    restarts: bool | Callable[[Any], bool],
    unit: Unit = Unit.NONE,
    needs: Capability | None = None,
    needed_for: Collection[object] = (),
    secret: bool = False,
) -> _Value:
    """Declares a dataclass field as a profile key. A `secret` one is left out of `repr`.

    `restarts` has no default, so that a new key cannot skip the rollout by omission.
    """
    declared = ProfileKey(default, read, restarts, unit, needs, needed_for)
    metadata = {ProfileKey: declared}
    if declared.is_table:
        return cast(_Value, dataclasses.field(default_factory=dict, repr=not secret, metadata=metadata))
    return dataclasses.field(default=default, repr=not secret, metadata=metadata)


def declared_keys(profile_type: Any) -> dict[str, ProfileKey]:
    """Returns a dataclass's keys. Every field must be declared with `key`, except those left out of comparisons."""
    return {field.name: field.metadata[ProfileKey] for field in dataclasses.fields(profile_type) if field.compare}

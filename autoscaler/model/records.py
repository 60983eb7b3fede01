"""For the values that are made once or more for every container."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar, dataclass_transform

Record = TypeVar("Record")


@dataclass_transform(frozen_default=True)
def record(cls: type[Record]) -> type[Record]:
    """A dataclass that the type checker keeps frozen. One frozen at run time takes several times as long to make."""
    return dataclass(slots=True, unsafe_hash=True)(cls)

"""Carries profiles as tables of pool-file keys, which the same readers check as check a pool file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from google.protobuf.struct_pb2 import ListValue, Struct

from autoscaler.config import parsers
from autoscaler.config.profile import PROFILE_READERS, SPEC_READERS, Definition, Profile, resolve


def encode_definitions(definitions: Mapping[str, Definition]) -> dict[str, Struct]:
    tables = {name: Struct() for name in definitions}
    for name, definition in definitions.items():
        settings = {key: getattr(definition.spec, key) for key in SPEC_READERS} | {"workers": definition.workers}
        tables[name].update(
            {key: list(each) if isinstance(each, tuple) else each for key, each in settings.items() if each is not None}
        )
    return tables


def decode_definitions(tables: Mapping[str, Struct]) -> dict[str, Definition]:
    profiles = {}
    for name in sorted(tables):
        with parsers.located("profiles"):
            parsers.name(name)
        profiles[name] = Profile(**parsers.read_table(_plain(tables[name]), PROFILE_READERS, f"profiles.{name}"))
    return resolve(profiles)


def _plain(value: Any) -> Any:
    if isinstance(value, Struct):
        # A map has no fixed order, and a request that is repeated must read the same.
        return {key: _plain(value[key]) if value.fields[key].WhichOneof("kind") else None for key in sorted(value)}
    if isinstance(value, ListValue):
        return [_plain(value[at]) if each.WhichOneof("kind") else None for at, each in enumerate(value.values)]
    # Every number comes as a float, but an argument written as 8 must not become "8.0".
    return int(value) if isinstance(value, float) and value.is_integer() else value

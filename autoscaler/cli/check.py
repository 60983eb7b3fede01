"""`autoscaler check`: validates a pool file, and starts nothing."""

from __future__ import annotations

import argparse
import dataclasses
import os
import shlex
import shutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from autoscaler.cli.text import Commands, add_json_flag, complain, inert, print_json
from autoscaler.core.units import format_duration, format_size

if TYPE_CHECKING:
    from autoscaler.api.pool_file import PoolFile
    from autoscaler.core.profile import Definition

_DURATIONS = ("ready_after", "start_timeout", "allocation_timeout", "grace", "drain_timeout")


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("check", help="validate a pool file, and print its resolved profiles")
    parser.add_argument("pool_file", metavar="POOL.toml")
    add_json_flag(parser)
    parser.set_defaults(handle=_check)


def _check(arguments: argparse.Namespace) -> int:
    from autoscaler.api.pool_file import read_pool_file

    file = read_pool_file(arguments.pool_file)
    profiles = check_against_machine(file)
    if arguments.json:
        print_json({"name": file.name, "manager": file.manager.get("kind", "local"), "profiles": profiles})
        return 0
    print(f"Pool {file.name} is valid.")
    for name, settings in profiles.items():
        print(f"\n{name}")
        for key, value in settings.items():
            if shown := _shown(key, value):
                print(f"  {key.removesuffix('_mb'):<19}{inert(shown)}")
    return 0


def check_against_machine(file: PoolFile) -> dict[str, dict[str, Any]]:
    """The resolved profiles. For the local manager, raises if one cannot fit, and warns if one cannot start."""
    from autoscaler.core.cluster import Cluster
    from autoscaler.core.manager_settings import LocalSettings, read_manager
    from autoscaler.core.profile import resolve
    from autoscaler.core.resources import Node
    from autoscaler.core.values import located
    from autoscaler.managers.local.machine import machine_memory_mb

    definitions, backend, cluster = resolve(file.profiles), read_manager(file.manager).backend, Cluster()
    if isinstance(backend, LocalSettings):
        cluster.update_nodes(backend.nodes or [Node("", backend.memory_mb or machine_memory_mb())], complete=True)
        with located(str(file.path)):
            for name, definition in definitions.items():
                definition.spec.check_fits(f"profiles.{name}", cluster.largest_container_mb)
        warn_of_missing_programs(definitions, f"{file.path}: ")
    return {name: _settings(each, cluster.cap_mb(each.spec)) for name, each in definitions.items()}


def warn_of_missing_programs(definitions: Mapping[str, Definition], source: str = "") -> None:
    """Only a warning, since the program may be there by the time that its profile is scaled up."""
    looked_up = set()
    for name, definition in definitions.items():
        spec = definition.spec
        program = os.path.join(spec.cwd, spec.command[0]) if os.sep in spec.command[0] else spec.command[0]
        search = (program, spec.env.get("PATH"))
        if search not in looked_up and not shutil.which(program, path=search[1]):
            complain(f"warning: {source}profiles.{name}.command: no program {spec.command[0]!r} can be run here")
        looked_up.add(search)


def _settings(definition: Definition, cap_mb: int) -> dict[str, Any]:
    spec = definition.spec
    settings = {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec)}
    # Names alone: the values may be secrets.
    settings["env"], settings["properties"] = sorted(spec.env), sorted(spec.properties)
    del settings["memory"]
    sizes = {"memory_mb": spec.initial_mb(cap_mb), "max_memory_mb": settings.pop("max_memory"), "cap_mb": cap_mb}
    return {"command": spec.command, "workers": definition.workers, **sizes, **settings}


def _shown(key: str, value: Any) -> str:
    if value is None:
        return ""
    if key == "command":
        return shlex.join(value)
    if key.endswith("_mb"):
        return format_size(value)
    if key in _DURATIONS:
        return format_duration(value)
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)

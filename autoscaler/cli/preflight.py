"""Checks profiles against this machine before anything starts."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping
from functools import cache

from autoscaler.api.pool_file import PoolFile
from autoscaler.cli.text import complain
from autoscaler.core.cluster import Cluster
from autoscaler.core.constraints import matches
from autoscaler.core.manager_settings import LocalSettings, read_manager
from autoscaler.core.profile import Definition, Profile, Spec, resolve
from autoscaler.core.resources import Capability, ManagerInfo, Node
from autoscaler.core.units import format_size
from autoscaler.core.values import located
from autoscaler.managers.local.machine import machine_memory_mb
from autoscaler.managers.local.node_book import with_defaults

_SHELL_OPERATORS = ("|", "||", "&&", ">", ">>", "<", "2>", "2>&1")

_which = cache(shutil.which)


def check_against_machine(file: PoolFile, *, resuming: bool = False) -> tuple[Mapping[str, Definition], Cluster]:
    """For the local manager, raises if a profile cannot fit, and warns of what is likely to go wrong.

    A pool that resumes may have other nodes and set points than its file's, so its controller checks the fit.
    """
    definitions, backend, cluster = resolve(file.profiles), read_manager(file.manager).backend, Cluster()
    if not isinstance(backend, LocalSettings):
        return definitions, cluster
    machine_mb = machine_memory_mb()
    nodes = backend.nodes or (Node("local", backend.memory_mb or machine_mb),)
    cluster.manager = ManagerInfo("local", machine_mb, capabilities=frozenset(Capability))
    cluster.update_nodes(tuple(map(with_defaults, nodes)), complete=True)
    if not resuming:
        with located(str(file.path)):
            for name, definition in definitions.items():
                cluster.check_fits(definition.spec, f"profiles.{name}")
                cluster.check_gang_fits(definition.spec, definition.workers, f"profiles.{name}")

    warnings = list(_manager_warnings(backend, sum(node.memory_mb for node in nodes), machine_mb))
    for name, definition in definitions.items():
        warnings += [f"profiles.{name}.{warning}" for warning in launch_warnings(definition.spec)]
        warnings += [f"profiles.{name}.{warning}" for warning in idle_keys(file.profiles[name], definition.spec)]
        if not (resuming or any(matches(definition.spec.constraints, node) for node in cluster.nodes.values())):
            warnings.append(f"profiles.{name}.constraints: no node matches them, so no worker starts until one does")
    for warning in warnings:
        complain(f"warning: {file.path}: {warning}")
    return definitions, cluster


def _manager_warnings(settings: LocalSettings, shared_out_mb: int, machine_mb: int) -> Iterator[str]:
    if shared_out_mb > machine_mb:
        key = "nodes" if settings.nodes else "memory"
        yield f"manager.{key}: shares out {format_size(shared_out_mb)}, but this machine has {format_size(machine_mb)}"
    if os.path.isfile(settings.log_dir):
        yield f"manager.log_dir: {settings.log_dir} is a file, not a folder"


def idle_keys(profile: Profile, spec: Spec) -> Iterator[str]:
    """Only warnings: a derived profile may put these keys to use."""
    if profile.health_path is not None and spec.health != "http":
        yield 'health_path: has no effect without health = "http"'
    if profile.gang_timeout is not None and spec.gang == "none":
        yield 'gang_timeout: has no effect without gang = "hard" or "soft"'
    if spec.per_node and (profile.workers or 0) > 1:
        yield "workers: a per-node profile runs one on each matching node, whatever the number"


def launch_warnings(spec: Spec) -> Iterator[str]:
    """Only warnings: a program or folder may be there by the time that its profile is scaled up."""
    program = spec.command[0]
    if spec.cwd and not os.path.isdir(spec.cwd):
        yield f"cwd: there is no folder {spec.cwd}"
    elif not _which(os.path.join(spec.cwd, program) if os.sep in program else program, path=spec.env.get("PATH")):
        yield f"command: no program {program!r} can be run here"
    if operator := next((each for each in spec.command if each in _SHELL_OPERATORS), None):
        yield f'command: no shell runs it, so {operator} is a plain argument; for a shell, use ["sh", "-c", "..."]'

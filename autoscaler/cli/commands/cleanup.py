"""`autoscaler cleanup`: removes from a cluster the applications whose managers have gone."""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from autoscaler.cli.render.text import Commands, add_json_flag, print_error, print_json, table
from autoscaler.config import parsers
from autoscaler.config.manager import ClusterSettings
from autoscaler.config.units import format_duration
from autoscaler.model.endpoint import Endpoint
from autoscaler.model.errors import AutoscalerError, InvalidInput, Reason
from autoscaler.plugins.registry import read_kind
from autoscaler.plugins.settings import ManagerSettings, read_manager

if TYPE_CHECKING:
    from autoscaler.managers.cluster.leases import Finding


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser(
        "cleanup",
        help="remove abandoned applications from a cluster",
        description="Removes each application that has had no manager for longer than its lease, with its containers.",
        usage="%(prog)s [options] POOL.toml\n       %(prog)s [options] --manager KIND [--config FILE]",
    )
    parser.add_argument("pool_file", nargs="?", metavar="POOL.toml", help="only runs of this pool, on its cluster")
    parser.add_argument("--manager", metavar="KIND", help="every pool's, on this kind of cluster")
    parser.add_argument("--config", metavar="FILE", type=Path, help="with --manager, a file with a [manager] table")
    parser.add_argument("--dry-run", action="store_true", help="only list them")
    add_json_flag(parser)
    parser.set_defaults(handle=_cleanup)


def _cleanup(arguments: argparse.Namespace) -> int:
    manager, pool = _scope(arguments)
    settings = manager.backend
    if isinstance(settings, Endpoint):
        raise InvalidInput(
            f"{arguments.pool_file}: its manager runs on its own, and only that knows the cluster; "
            "use --manager KIND with that manager's --config"
        )
    if manager.declaration and manager.declaration.cleanup_note:
        findings = []
        (print_error if arguments.json else print)(manager.declaration.cleanup_note)
    else:
        assert isinstance(settings, ClusterSettings)
        findings = _clean_up(settings, pool, dry_run=arguments.dry_run)
        if not arguments.json:
            _show(findings, dry_run=arguments.dry_run)
    if arguments.json:
        print_json({"manager": settings.kind, "applications": findings})
    failed = [each for each in findings if each.state == "failed"]
    for each in failed:
        print_error(f"cannot remove {each.id}: {each.error}")
    return 1 if failed else 0


def _scope(arguments: argparse.Namespace) -> tuple[ManagerSettings, str | None]:
    """Returns the manager's settings, and the name of the pool to clean up, or None for every pool."""
    from autoscaler.api.pool_file import read_pool_file
    from autoscaler.cli.commands.manager import configured_table

    if arguments.pool_file and not (arguments.manager or arguments.config):
        file = read_pool_file(arguments.pool_file)
        manager, pool = file.manager, file.name
    elif arguments.manager and not arguments.pool_file:
        with parsers.located("--manager"):
            kind = read_kind(arguments.manager)
        manager, pool = configured_table(arguments.config, kind), None
    else:
        raise InvalidInput("give either a pool file, or --manager KIND, as in: autoscaler cleanup --manager nomad")
    return read_manager(manager), pool


def _clean_up(settings: ClusterSettings, pool: str | None, *, dry_run: bool) -> list[Finding]:
    import asyncio

    from autoscaler.managers.cluster.driver import LeasingDriver
    from autoscaler.managers.cluster.leases import clean_up
    from autoscaler.managers.discovery import make_driver

    def watching(seconds: float) -> None:
        print_error(f"watching for {format_duration(round(seconds))}, in case a manager is only late")

    driver = make_driver(settings)
    if not isinstance(driver, LeasingDriver):
        message = f"the {settings.kind} backend cannot list abandoned applications; use the cluster's own tools"
        raise AutoscalerError(message, Reason.UNSUPPORTED)
    return asyncio.run(clean_up(driver, pool, dry_run=dry_run, watching=watching))


def _show(findings: Sequence[Finding], *, dry_run: bool) -> None:
    rows = [
        (each.id, each.pool, each.containers, _age(each), format_duration(each.lease), each.state) for each in findings
    ]
    if rows:
        print(*table(("APPLICATION", "POOL", "CONTAINERS", "RENEWED", "LEASE", "STATE"), rows), "", sep="\n")
    count = sum(each.state == ("abandoned" if dry_run else "removed") for each in findings)
    print(f"{'Would remove' if dry_run else 'Removed'} {count} of {len(findings)} found.")


def _age(finding: Finding) -> str:
    if finding.renewed_at is None:
        return "-"
    return f"{format_duration(max(0, round(time.time() - finding.renewed_at)))} ago"

"""The commands that report demand, progress, health and activity to a service, and `wait-dismissed`."""

from __future__ import annotations

import argparse
import os
from datetime import datetime
from typing import TYPE_CHECKING

from autoscaler.cli.commands.control import print_receipt
from autoscaler.cli.flags import add_client_command
from autoscaler.cli.render.text import Commands, print_json
from autoscaler.model.errors import InvalidInput, WaitTimeout, quoted

if TYPE_CHECKING:
    from autoscaler.api.client import Client


def add_commands(commands: Commands) -> None:
    demand = add_client_command(commands, "report-demand", "size a profile by the tasks that wait", _demand)
    demand.add_argument("profile", metavar="PROFILE")
    demand.add_argument("backlog", metavar="BACKLOG")
    demand.add_argument(
        "--busy",
        metavar="WORKER[=TASKS]",
        nargs="*",
        action="extend",
        help="all the busy workers, even if that is none (default: go by the workers' own reports)",
    )

    progress = add_client_command(commands, "report-progress", "size a profile to finish by a deadline", _progress)
    progress.add_argument("profile", metavar="PROFILE")
    progress.add_argument("remaining", metavar="REMAINING", help="the tasks that have not ended")
    progress.add_argument("deadline", metavar="DEADLINE", help="such as 2030-01-31T06:00Z, or epoch seconds")

    health = add_client_command(commands, "report-health", "say whether a worker is healthy", _health)
    health.add_argument("health", choices=("healthy", "unhealthy"))
    activity = add_client_command(commands, "report-activity", "say whether a worker is busy", _activity)
    activity.add_argument("activity", choices=("busy", "idle"))
    wait = add_client_command(commands, "wait-dismissed", "wait until a worker is chosen to go", _wait_dismissed)
    wait.add_argument("--timeout", metavar="DURATION", help="fail after this long")
    for parser in (health, activity, wait):
        parser.add_argument("worker", metavar="WORKER", nargs="?", help="default: $AUTOSCALER_WORKER_ID")


def _demand(client: Client, arguments: argparse.Namespace) -> None:
    busy = None
    if arguments.busy is not None:
        items = (item.partition("=") for each in arguments.busy for item in each.replace(",", " ").split())
        busy = {name: tasks if equals else None for name, equals, tasks in items}
    receipt = client.report_demand(arguments.profile, arguments.backlog, busy=busy)
    print_receipt(arguments, receipt, f"set point {receipt.set_point}")


def _progress(client: Client, arguments: argparse.Namespace) -> None:
    receipt = client.report_progress(arguments.profile, arguments.remaining, _deadline(arguments.deadline.strip()))
    print_receipt(arguments, receipt, f"set point {receipt.set_point}")


def _deadline(text: str) -> float:
    try:
        return float(text) if text.replace(".", "", 1).isdecimal() else datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise InvalidInput(f"deadline: {quoted(text)} is not a time like 2030-01-31T06:00Z, or epoch seconds") from None


def _health(client: Client, arguments: argparse.Namespace) -> None:
    worker, attempt = _worker_and_attempt(arguments)
    client.report_worker(worker, healthy=arguments.health == "healthy", attempt=attempt)
    _print_result(arguments, worker, arguments.health, health=arguments.health)


def _activity(client: Client, arguments: argparse.Namespace) -> None:
    worker, attempt = _worker_and_attempt(arguments)
    dismissed = client.report_worker(worker, busy=arguments.activity == "busy", attempt=attempt)
    state = "dismissed" if dismissed else arguments.activity
    _print_result(arguments, worker, state, activity=arguments.activity, dismissed=dismissed)


def _wait_dismissed(client: Client, arguments: argparse.Namespace) -> None:
    worker, attempt = _worker_and_attempt(arguments)
    if not client.wait_dismissed(worker, arguments.timeout, attempt=attempt):
        raise WaitTimeout(f"timed out: {worker} has not been chosen to go")
    _print_result(arguments, worker, "dismissed", dismissed=True)


def _worker_and_attempt(arguments: argparse.Namespace) -> tuple[str, int | None]:
    """Returns the worker named in the arguments, or else the worker and attempt in which this command runs."""
    worker = arguments.worker or os.environ.get("AUTOSCALER_WORKER_ID")
    if not worker:
        raise InvalidInput("name the worker; that can be left out only inside one")
    # With the attempt, a late report from this container is not applied to its replacement.
    attempt = "" if arguments.worker else os.environ.get("AUTOSCALER_ATTEMPT", "")
    return worker, int(attempt) if attempt.isdecimal() else None


def _print_result(arguments: argparse.Namespace, worker: str, state: str, **fields: object) -> None:
    if arguments.json:
        print_json({"worker": worker, **fields})
    else:
        print(f"{worker}: {state}")

"""Builds workers' commands, and queries workers' status."""

from __future__ import annotations

import sys
import textwrap

from autoscaler import Pool, WorkerStatus

SLEEP = ("sleep", "600")


def python(source: str) -> tuple[str, ...]:
    return (sys.executable, "-S", "-c", "import os, signal, sys, time\n" + textwrap.dedent(source))


def shell(script: str) -> tuple[str, ...]:
    return ("sh", "-c", script)


def worker(pool: Pool, name: str) -> WorkerStatus:
    return pool.explain(name).worker


def runs_attempt(pool: Pool, name: str, attempt: int) -> bool:
    """Returns whether the worker has a running container for the given attempt."""
    status = worker(pool, name)
    return status.attempt == attempt and bool(status.native_id)

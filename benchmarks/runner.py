"""Finds the benchmarks, and runs each in a process of its own, so that none inherits another's heap or threads."""

from __future__ import annotations

import importlib
import multiprocessing
import re
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.results import Result


class BenchmarkFailed(Exception):
    pass


def find(folder: Path = Path(__file__).parent) -> list[str]:
    """Returns the modules that define `run(quick)`. It reads their source, since importing them takes seconds."""
    entry = re.compile(r"^def run\(quick\b", re.MULTILINE)
    return sorted(path.stem for path in folder.glob("*.py") if entry.search(path.read_text(encoding="utf-8")))


def results_of(module: str, quick: bool) -> Iterator[Result]:
    """Runs a benchmark, and yields each result as it arrives, so that a later failure does not lose it."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_results, args=(module, quick, sender))
    process.start()
    sender.close()
    with receiver, suppress(EOFError):
        while result := receiver.recv():
            yield result
    process.join()
    if process.exitcode:
        raise BenchmarkFailed(f"{module} ended with code {process.exitcode}")


def _send_results(module: str, quick: bool, sender: Connection) -> None:
    try:
        for result in importlib.import_module(module).run(quick):
            sender.send(result)
    finally:
        sender.send(None)  # Mark the end explicitly: a process that the benchmark left behind may hold the pipe open.

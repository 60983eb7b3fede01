"""Stopping a pool in which a few real workers run and a million wait, for room or behind `parallelism`."""

from __future__ import annotations

import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from autoscaler import Client
from benchmarks.large_service import PROFILE, TIMEOUT_SECONDS, server
from benchmarks.results import Result, Series

_RUNNING = 4
_LIMITS = {"for room": ("1GiB", ""), "behind `parallelism`": ("2GiB", f"parallelism = {_RUNNING}")}


def run(quick: bool) -> list[Result]:
    size = 100 if quick else 1_000_000
    return [
        Result(f"{title} {size:,} that wait {how}", Series("pool", [_measure(end, size, *limits)]), at_most=10)
        for title, end in (("Stopping", _stop), ("Scaling away", _scale_to_zero), ("Ctrl-C on", _interrupt))
        for how, limits in _LIMITS.items()
    ]


def _measure(end: Callable[[Path], float], size: int, memory: str, key: str) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "starts").touch()
        (folder / "pool.toml").write_text(
            f'[manager]\nmemory = "{memory}"\n[profiles.{PROFILE}]\nworkers = {size}\nmemory = "256MiB"\n{key}\n'
            f'command = ["sh", "-c", "echo >>{folder}/starts; exec sleep {TIMEOUT_SECONDS}"]\n'
        )
        seconds = end(folder)
        if _starts(folder) != _RUNNING:
            raise RuntimeError(f"{_starts(folder) - _RUNNING} waiting workers were started")
        return seconds


def _stop(folder: Path) -> float:
    with _serving(folder) as (process, client):
        start = time.perf_counter()
        client.stop()
        process.wait(TIMEOUT_SECONDS)
        return time.perf_counter() - start


def _scale_to_zero(folder: Path) -> float:
    with _serving(folder) as (_, client):
        start = time.perf_counter()
        client.scale(PROFILE, 0)
        client.wait_ready(timeout=TIMEOUT_SECONDS)
        seconds = time.perf_counter() - start
        client.stop()
        return seconds


def _interrupt(folder: Path) -> float:
    command = [sys.executable, "-m", "autoscaler", "run", str(folder / "pool.toml")]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            _wait_for_starts(folder)
        finally:
            start = time.perf_counter()
            process.send_signal(signal.SIGINT)
    return time.perf_counter() - start


@contextmanager
def _serving(folder: Path) -> Iterator[tuple[subprocess.Popen[str], Client]]:
    state_dir = folder / "state"
    with (
        server("autoscaler", "serve", folder / "pool.toml", "--state-dir", state_dir) as process,
        Client(state_dir=state_dir) as client,
    ):
        _wait_for_starts(folder)
        yield process, client


def _starts(folder: Path) -> int:
    return (folder / "starts").stat().st_size


def _wait_for_starts(folder: Path) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while _starts(folder) < _RUNNING:
        if time.monotonic() > deadline:
            raise RuntimeError("the first workers did not start")
        time.sleep(0.05)

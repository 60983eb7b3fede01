"""Describes a backend to the conformance suite."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from autoscaler.config import parsers

POOL_NAME = "conformance"
with parsers.located("CONFORMANCE_TIMEOUT"):
    TIMEOUT = parsers.timeout(os.environ.get("CONFORMANCE_TIMEOUT", "30s"))
    """How many seconds to wait for any one step of a test."""


@dataclass(frozen=True)
class Work:
    """What a test's container does, in the order of the fields."""

    ignores_sigterm: bool = False
    prints: str = ""
    """A line for stdout."""
    needs_mb: int = 0
    """How much memory to allocate and keep."""
    exits: int | None = None
    """The exit code. With None, the container runs until it is stopped."""


class Subject:
    """A backend under test. A subclass sets `kind`, and overrides whatever else differs from the defaults.

    Some tests fill the cluster, so it must be small and otherwise idle. Each node needs the capacity for at least four
    containers of `small_mb`.
    """

    kind: str
    small_mb: int = 64
    """A container size that is enough for any `Work` without `needs_mb`."""
    image: str = ""
    """The container image, for a backend that needs one."""
    has_addresses: bool = True
    """Whether containers can really listen on a port. It matters only if the backend claims `Capability.PORTS`."""
    runs_python: bool = True
    """Whether containers really run the tests' Python. It matters only for `private_tmp` and the ways to stop."""

    def config(self, folder: Path) -> str:
        """Returns the TOML file for `autoscaler manager KIND --config`, which is then written to `folder`."""
        return f'[manager]\nkind = "{self.kind}"\n'

    def express(self, work: Work) -> tuple[Sequence[str], Mapping[str, str]]:
        """Returns the command and environment that do `work`. The default needs the tests' Python on every node."""
        steps = [
            work.ignores_sigterm and "signal.signal(signal.SIGTERM, signal.SIG_IGN)",
            work.prints and f"print({work.prints!r}, flush=True)",
            work.needs_mb and f"held = b'x' * ({work.needs_mb} << 20)",
            "time.sleep(3600)" if work.exits is None else f"sys.exit({work.exits})",
        ]
        return python("\n".join(str(step) for step in steps if step)), {}

    @contextmanager
    def serving(self, folder: Path) -> Iterator[str]:
        """Runs a manager for the duration of the block, and yields its address. `folder` is empty and temporary."""
        config = folder / "manager.toml"
        config.write_text(self.config(folder))
        with manager_process(
            folder, self.kind, "--config", str(config), "--state-dir", str(folder / "state")
        ) as address:
            yield address


def python(source: str) -> tuple[str, ...]:
    """Returns the command that runs `source`, with `os`, `signal`, `sys` and `time` imported."""
    return (sys.executable, "-S", "-c", "import os, signal, sys, time\n" + source)


@contextmanager
def manager_process(folder: Path, *arguments: str) -> Iterator[str]:
    """Runs `autoscaler manager` and yields its address. Fails if the manager does not start, or logs a traceback."""
    log = folder / "manager.log"
    command = [sys.executable, "-m", "autoscaler", "manager", *arguments]
    with (
        log.open("a") as stderr,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as process,
    ):
        assert process.stdout
        try:
            # A cluster's libraries may print before the manager prints its address.
            greeting = next((line for line in process.stdout if line.startswith("Serving")), "")
            assert greeting, log.read_text()
            yield greeting.strip().partition(" on ")[2]
        finally:
            process.terminate()
            try:
                process.wait(TIMEOUT)
            finally:
                process.kill()
    assert "Traceback" not in log.read_text(), log.read_text()

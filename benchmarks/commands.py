"""Times `autoscaler run` and `autoscaler status` from start to exit, against an interpreter that only imports gRPC."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.results import Result, Series, interleave
from benchmarks.workers import now, pause_between_samples

_AUTOSCALER = (sys.executable, "-m", "autoscaler")
_POOL_FILE = '[profiles.w]\ncommand = ["sleep", "600"]\nmemory = "32MiB"\nworkers = 4\n'


def run(quick: bool) -> Iterator[Result]:
    rounds = 1 if quick else 21

    def compare(title: str, arguments: list[str], max_ratio: float) -> Result:
        ours, floor = interleave(rounds, _timer(*_AUTOSCALER, *arguments), _timer(sys.executable, "-c", "import grpc"))
        return Result(title, Series("command", ours), Series("`import grpc`", floor), max_ratio)

    yield compare("`autoscaler run -n 1 -- true`", ["run", "-n", "1", "--", "true"], 6)
    with TemporaryDirectory(prefix="bench-") as folder:
        pool_file, state = Path(folder, "pool.toml"), ["--state-dir", f"{folder}/state"]
        pool_file.write_text(_POOL_FILE)
        serve = [*_AUTOSCALER, "serve", str(pool_file), *state]
        with subprocess.Popen(serve, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as service:
            try:
                _timer(*_AUTOSCALER, "status", *state, "--retry-for", "60s")()
                yield compare("`autoscaler status`", ["status", *state], 3)
            finally:
                # Use `stop`: after a signal, the service leaves its workers running for the next one to adopt.
                if subprocess.run([*_AUTOSCALER, "stop", *state], stdout=subprocess.DEVNULL).returncode:
                    service.terminate()


def _timer(*command: str) -> Callable[[], float]:
    def sample() -> float:
        pause_between_samples()
        start = now()
        # No timeout: with one, `subprocess.run` polls, which rounds the time up.
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        return now() - start

    return sample

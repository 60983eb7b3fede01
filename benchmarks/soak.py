"""The memory of a service's controller and manager over a long churn of real workers. `make bench` leaves it out."""

from __future__ import annotations

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from autoscaler import Client

_AUTOSCALER = [sys.executable, "-m", "autoscaler"]
_POOL_FILE = """
[profiles.finishing]
command = ["sh", "-c", "seq 20; sleep 0.2"]
private_tmp = true

[profiles.crashing]
command = ["sh", "-c", "echo failed >&2; test $AUTOSCALER_ATTEMPT = 1 && exit 3; kill -9 $$"]
memory = "64MiB"

[profiles.hanging]
command = ["sleep", "600"]
attempt_timeout = "0.2s"

[profiles.dismissed]
command = ["sh", "-c", "echo started; exec sleep 600"]
"""
_PROFILES = ("finishing", "crashing", "hanging", "dismissed")
_WORKERS = 5
_ROUND_SECONDS = 0.3


def _anonymous_mb(process: psutil.Process) -> float:
    """Leaves out the pages of files, which Linux can take back at any time, and so hide growth."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 2**20


def _churn(client: Client, controller: psutil.Process, minutes: int) -> None:
    (manager,) = controller.children()
    print("| Minute | Containers | Controller, MiB | Manager, MiB |\n|---|---|---|---|")
    start, minute = time.monotonic(), 0
    while True:
        # One call for each worker, so that the remembered receipts reach their limit well within the run.
        for workers, profile in itertools.product(range(1, _WORKERS + 1), _PROFILES):
            client.scale(profile, workers)
        time.sleep(_ROUND_SECONDS)
        containers = max(worker.container_id for each in client.status().profiles.values() for worker in each.workers)
        for workers, profile in itertools.product(reversed(range(_WORKERS)), _PROFILES):
            client.scale(profile, workers)
        if time.monotonic() - start >= 60 * minute:
            sizes = " | ".join(f"{_anonymous_mb(each):.1f}" for each in (controller, manager))
            print(f"| {minute} | {containers:,} | {sizes} |", flush=True)
            if minute == minutes:
                return
            minute += 1


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=int, default=30, choices=range(24 * 60 + 1), metavar="N", help="default 30")
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as folder:
        pool_file, state_dir = Path(folder, "pool.toml"), Path(folder, "state")
        pool_file.write_text(_POOL_FILE)
        command = [*_AUTOSCALER, "serve", str(pool_file), "--state-dir", str(state_dir)]
        with (
            Path(folder, "service.log").open("w") as log,
            subprocess.Popen(command, stdout=log, stderr=log) as service,
            Client(state_dir=state_dir, retry_for=60) as client,
        ):
            try:
                client.status()  # Waits until the service is up.
                _churn(client, psutil.Process(service.pid), minutes)
            finally:
                client.stop()


if __name__ == "__main__":
    main()

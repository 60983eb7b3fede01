"""Starts Temporal and `autoscaler serve`, runs the workflow in temporal_workflow.py, and stops them again.

Run it with `make demo-temporal`.
"""

import argparse
import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from temporal_server import temporal_server
from temporal_workflow import PROFILE, CountPrimes
from temporalio.client import Client as TemporalClient
from temporalio.client import WorkflowFailureError
from temporalio.worker import Worker

from autoscaler import AsyncClient, Client
from autoscaler.integrations.temporal import scaling_activities

LIMITS = [1_000_000, 10_000_000, 20_000_000, 300_000_000]


@contextmanager
def autoscaler_service(folder: Path, temporal_address: str) -> Iterator[Path]:
    """Runs `autoscaler serve`, and yields its state folder."""
    state_dir, pool_file = folder / "state", Path(__file__).with_name("temporal_pool.toml")
    command = [sys.executable, "-m", "autoscaler", "serve", str(pool_file), "--state-dir", str(state_dir)]
    # The pool file's `python3` must resolve to this interpreter, which has the Temporal SDK.
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    environment = {**os.environ, "PATH": path, "TEMPORAL_ADDRESS": temporal_address}
    # In its own session: a Ctrl-C would end the service and leave its workers for the next start.
    with subprocess.Popen([*command, "--log-level", "error"], env=environment, start_new_session=True) as service:
        try:
            yield state_dir
        finally:
            try:
                with Client(state_dir=state_dir, retry_for=30) as client:
                    client.stop()
            except BaseException:
                service.terminate()
                raise


class EventPrinter:
    def __init__(self, pool: AsyncClient) -> None:
        self._pool = pool
        self._last_sequence = 0

    async def print_new(self, *, follow: bool) -> None:
        async for event in self._pool.events(self._last_sequence, follow=follow):
            print(f"  pool: {event.message}", flush=True)
            self._last_sequence = event.sequence


async def run(temporal_address: str, state_dir: Path, limits: list[int]) -> int:
    temporal = await TemporalClient.connect(temporal_address)
    # This worker runs the workflow and the scaling, so it stays outside the pool.
    async with (
        AsyncClient(state_dir=state_dir, retry_for=60) as pool,
        Worker(temporal, task_queue="control", workflows=[CountPrimes], activities=scaling_activities(pool)),
    ):
        printer = EventPrinter(pool)
        printing = asyncio.create_task(printer.print_new(follow=True))
        try:
            counts = await temporal.execute_workflow(CountPrimes.run, limits, id="primes", task_queue="control")
            lines = [
                f"{count.primes:,} primes below {count.limit:,}: "
                f"attempt {count.attempt}, on {count.worker} with {count.memory_mb} MiB"
                for count in counts
            ]
            exit_code = 0
        except WorkflowFailureError as failure:
            cause: BaseException = failure
            while cause.__cause__:
                cause = cause.__cause__
            lines, exit_code = [f"The workflow failed: {cause}"], 1
        await pool.wait_ready(PROFILE, timeout=60)  # The set point is zero, so this waits for the last worker to exit.
        printing.cancel()
        await printer.print_new(follow=False)
        profile = (await pool.status()).profiles[PROFILE]
    print(*lines, f"Set point {profile.set_point}, with {len(profile.workers)} workers left.", sep="\n")
    return exit_code


def main() -> int:
    parser = argparse.ArgumentParser(description="Counts primes on Temporal workers that a workflow scales.")
    parser.add_argument("limits", metavar="LIMIT", type=int, nargs="*", default=LIMITS)
    limits = parser.parse_args().limits
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with SIGINT ignored.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            temporal_server(Path(folder, "temporal.log")) as address,
            autoscaler_service(Path(folder), address) as state_dir,
        ):
            return asyncio.run(run(address, state_dir, limits))
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())

"""A Temporal worker that counts primes. The pool starts it; it needs nothing from the autoscaler package."""

import asyncio
import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

TASK_QUEUE = "primes"


@dataclass
class Count:
    limit: int
    primes: int
    attempt: int
    worker: str
    memory_mb: int


@activity.defn
def count_primes(limit: int) -> Count:
    """Counts the primes below `limit`, using a byte of memory for each odd number."""
    if limit < 3:
        raise ApplicationError(f"the limit must be at least 3, not {limit}", non_retryable=True)
    sieve = bytearray(b"\1") * (limit // 2)  # The first byte stands for 2.
    for odd in range(3, math.isqrt(limit) + 1, 2):
        if sieve[odd // 2]:
            first = odd * odd // 2
            sieve[first::odd] = bytearray(len(range(first, len(sieve), odd)))
            activity.heartbeat()
    worker, memory_mb = os.environ["AUTOSCALER_WORKER_ID"], int(os.environ["AUTOSCALER_MEMORY_MB"])
    return Count(limit, sieve.count(1), activity.info().attempt, worker, memory_mb)


async def main() -> None:
    scaled_away = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, scaled_away.set)
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"])
    # One activity at a time, so that an OOM kill interrupts only the activity that caused it.
    with ThreadPoolExecutor(1) as thread:
        async with Worker(
            client,
            task_queue=TASK_QUEUE,
            activities=[count_primes],
            activity_executor=thread,
            max_concurrent_activities=1,
            # By default heartbeats are held for 80% of their timeout, which leaves a busy machine little slack.
            max_heartbeat_throttle_interval=timedelta(seconds=1),
        ):
            await scaled_away.wait()


if __name__ == "__main__":
    asyncio.run(main())

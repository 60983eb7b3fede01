"""A workflow that scales its own workers up, and back to zero when it ends."""

import asyncio
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

with workflow.unsafe.imports_passed_through():
    from temporal_worker import TASK_QUEUE, Count, count_primes

    from autoscaler.integrations.temporal import WorkflowPool

PROFILE = "primes"


@workflow.defn
class CountPrimes:
    @workflow.run
    async def run(self, limits: list[int]) -> list[Count]:
        pool = WorkflowPool()
        async with pool.scaled(PROFILE, 2, ttl=timedelta(minutes=5)):
            await pool.wait_ready(PROFILE, timedelta(minutes=1))
            return await asyncio.gather(*map(self._count, limits))

    async def _count(self, limit: int) -> Count:
        return await workflow.execute_activity(
            count_primes,
            limit,
            task_queue=TASK_QUEUE,
            start_to_close_timeout=timedelta(minutes=5),
            # A killed worker reports nothing: Temporal retries its activity when the heartbeats stop.
            heartbeat_timeout=timedelta(seconds=5),
            # A retry may land on another small worker, so allow an attempt for each worker and size.
            retry_policy=RetryPolicy(backoff_coefficient=1, maximum_attempts=10),
        )

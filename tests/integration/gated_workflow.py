"""Runs the activity of gated_worker.py."""

import asyncio
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy


@workflow.defn
class Gated:
    @workflow.run
    async def run(self, task_queue: str, names: list[str]) -> list[str]:
        # One attempt, so that a lost activity fails the test.
        options = {"start_to_close_timeout": timedelta(minutes=5), "retry_policy": RetryPolicy(maximum_attempts=1)}
        return await asyncio.gather(
            *(workflow.execute_activity("gated", name, task_queue=task_queue, **options) for name in names)
        )

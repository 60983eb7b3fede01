"""Workflows for the tests. `WorkflowPool` is not passed through, so it is loaded inside Temporal's sandbox."""

import asyncio
from datetime import timedelta

from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError

from autoscaler.integrations.temporal import ScaleResult, WorkflowPool


@workflow.defn
class UpThenDown:
    @workflow.run
    async def run(self) -> list[ScaleResult]:
        # Both calls are in one workflow task, through separate `WorkflowPool`s.
        return await asyncio.gather(WorkflowPool().scale("etl", 8), WorkflowPool().scale("etl", 0))


@workflow.defn
class Scale:
    @workflow.run
    async def run(self, profile: str, workers: int) -> ScaleResult:
        return await WorkflowPool().scale(profile, workers)


@workflow.defn
class Finish:
    @workflow.run
    async def run(self, profile: str, timeout: float | None) -> None:
        pool = WorkflowPool()
        async with pool.scaled(profile, 1):
            await pool.wait_done(profile, None if timeout is None else timedelta(seconds=timeout))


@workflow.defn
class Hold:
    @workflow.run
    async def run(self, ttl: float) -> None:
        async with WorkflowPool().scaled("etl", 1, ttl=timedelta(seconds=ttl)):
            await workflow.wait_condition(lambda: False)

    @workflow.update
    async def resize(self, workers: int) -> str:
        try:
            await WorkflowPool().scale("etl", workers)
        except ActivityError as error:
            assert isinstance(error.cause, ApplicationError)
            return error.cause.type
        return "applied"


@workflow.defn
class Nest:
    @workflow.run
    async def run(self) -> None:
        async with WorkflowPool().scaled("etl", 1), WorkflowPool().scaled("etl", 2):
            pass


WORKFLOWS = [UpThenDown, Scale, Finish, Hold, Nest]

"""Tests the scaling activities and `WorkflowPool`, with a real Temporal server and a real service."""

import asyncio
import functools
import subprocess
import sys
import uuid
from contextlib import asynccontextmanager

import pytest
from temporalio import activity
from temporalio.client import Client as TemporalClient
from temporalio.client import WorkflowFailureError
from temporalio.exceptions import ApplicationError, CancelledError
from temporalio.worker import ActivityInboundInterceptor, Interceptor, Replayer, Worker

from autoscaler import AsyncClient
from autoscaler.integrations.temporal import scaling_activities
from tests.integration.workflows import WORKFLOWS, Finish, Hold, Nest, Scale, UpThenDown
from tests.support.service import Service
from tests.support.waiting import PATIENCE, wait_until

POOL = """
[profiles.etl]
command = "sleep 600"
memory = "64MiB"
max_workers = 8

[profiles.quick]
basis = "etl"
command = "true"

[profiles.broken]
basis = "etl"
command = "false"
max_failures = 1
"""


class Harness(Interceptor):
    """A service, and a Temporal worker that scales it. A test may set `around` to disturb the activities."""

    def __init__(self, temporal_address, service):
        self.temporal_address, self.service = temporal_address, service
        self.queue = uuid.uuid4().hex
        self.around = lambda request, run: run()
        self.running = set()
        self.errors = []

    @asynccontextmanager
    async def working(self):
        self.temporal = await TemporalClient.connect(self.temporal_address)
        async with AsyncClient(state_dir=self.service.state_dir, retry_for=0) as client:
            activities = scaling_activities(client)
            async with Worker(
                self.temporal,
                task_queue=self.queue,
                workflows=WORKFLOWS,
                activities=activities,
                interceptors=[self],
                debug_mode=True,  # A loaded machine would trip the 2 s deadlock detector.
            ):
                yield

    def intercept_activity(self, next):
        harness = self

        class Inbound(ActivityInboundInterceptor):
            async def execute_activity(self, input):
                name = activity.info().activity_type
                harness.running.add(name)
                try:
                    return await harness.around(input.args[0], lambda: next.execute_activity(input))
                except ApplicationError as error:
                    harness.errors.append(error.type)
                    raise
                finally:
                    harness.running.discard(name)

        return Inbound(next)

    async def start(self, workflow, *arguments):
        return await self.temporal.start_workflow(
            workflow.run, args=arguments, id=uuid.uuid4().hex, task_queue=self.queue
        )

    async def run(self, workflow, *arguments):
        return await (await self.start(workflow, *arguments)).result()

    async def failure(self, workflow, *arguments):
        with pytest.raises(WorkflowFailureError) as failure:
            await self.run(workflow, *arguments)
        return failure.value.cause

    def profile(self, name="etl"):
        return self.service.client.status().profiles[name]

    def set_points(self):
        return [event.set_point for event in self.service.client.events(follow=False) if event.kind == "scaled"]


@pytest.fixture
def harness(temporal_address, processes, tmp_path):
    with Service(tmp_path, POOL) as service:
        yield Harness(temporal_address, service)


def with_worker(test):
    @functools.wraps(test)
    def run(harness, **fixtures):
        async def main():
            async with harness.working(), asyncio.timeout(4 * PATIENCE):
                await test(harness, **fixtures)

        asyncio.run(main())

    return run


async def until(condition):
    return await asyncio.to_thread(wait_until, condition)


@with_worker
async def test_a_delayed_scale_up_cannot_undo_a_later_scale_down(harness):
    scaled_down = asyncio.Event()

    async def delay_the_eight(request, run):
        if request.workers == 8:
            await scaled_down.wait()
        result = await run()
        scaled_down.set()
        return result

    harness.around = delay_the_eight
    up, down = await harness.run(UpThenDown)

    assert (up.superseded, down.superseded) == (True, False)
    assert down.timestamp == up.timestamp + 1 == harness.profile().timestamp
    assert harness.profile().set_point == 0
    assert 8 not in harness.set_points()


@with_worker
async def test_a_scale_up_retried_after_a_lost_reply_cannot_undo_a_later_scale_down(harness):
    scaled_up, scaled_down = asyncio.Event(), asyncio.Event()

    async def lose_the_first_reply(request, run):
        if request.workers == 0:
            await scaled_up.wait()
            result = await run()
            scaled_down.set()
            return result
        if scaled_up.is_set():
            await scaled_down.wait()
            return await run()
        await run()
        scaled_up.set()
        raise ApplicationError("the reply was lost")

    harness.around = lose_the_first_reply
    up, _ = await harness.run(UpThenDown)

    assert up.repeated
    assert harness.set_points() == [8, 0]


@with_worker
async def test_a_refusal_is_typed_by_its_reason_and_not_retried(harness):
    refusals = {"UNKNOWN_PROFILE": ("elt", 1), "OVER_MAX_WORKERS": ("etl", 9), "INVALID_ARGUMENT": ("etl", -1)}
    for reason, arguments in refusals.items():
        error = (await harness.failure(Scale, *arguments)).cause
        assert (error.type, error.non_retryable) == (reason, True)
    assert harness.errors == list(refusals)


@with_worker
async def test_a_scale_outlasts_an_outage_of_the_service(harness):
    harness.service.kill()
    handle = await harness.start(Scale, "etl", 1)
    await until(lambda: "UNAVAILABLE" in harness.errors)
    await asyncio.to_thread(harness.service.start)

    assert (await handle.result()).timestamp == harness.profile().timestamp
    assert harness.profile().set_point == 1


@with_worker
async def test_a_block_ends_at_zero_however_it_ends(harness):
    await harness.run(Finish, "quick", None)
    assert (await harness.failure(Finish, "broken", None)).cause.type == "WORKER_FAILED"
    assert (await harness.failure(Finish, "etl", 0.1)).cause.type == "TIMED_OUT"
    assert "already open" in (await harness.failure(Nest)).message
    assert harness.set_points() == [1, 0] * 4


@with_worker
async def test_cancelling_a_workflow_ends_its_wait_and_its_workers(harness, processes):
    handle = await harness.start(Finish, "etl", None)
    await until(lambda: "autoscaler.wait_done" in harness.running and processes.workers())
    await handle.cancel()

    with pytest.raises(WorkflowFailureError) as failure:
        await handle.result()
    assert isinstance(failure.value.cause, CancelledError)
    assert harness.profile().set_point == 0
    await until(lambda: not harness.running and not processes.workers())


@with_worker
async def test_a_ttl_is_renewed_until_the_workflow_is_terminated(harness, processes):
    sent = []

    async def record(request, run):
        sent.append(request)
        if request.workers == 9:  # Delay the refusal until a renewal has repeated the refused set point.
            await until(lambda: sum(each.workers == 9 for each in sent) > 1)
        return await run()

    harness.around = record
    handle = await harness.start(Hold, 3)
    await until(processes.workers)
    assert await handle.execute_update(Hold.resize, 2) == "applied"
    assert await handle.execute_update(Hold.resize, 9) == "OVER_MAX_WORKERS"
    refused_at = max(request.timestamp for request in sent if request.workers == 9)
    await until(lambda: (now := harness.profile()).timestamp > refused_at and now.set_point == 2)
    await handle.terminate()

    await until(lambda: harness.profile().set_point == 0 and not processes.workers())
    assert all(request.workers > 0 and request.ttl_seconds == 3 for request in sent)
    replay = await Replayer(workflows=WORKFLOWS, debug_mode=True).replay_workflow(await handle.fetch_history())
    assert replay.replay_failure is None


def test_importing_without_the_extra_says_what_to_install():
    program = "import sys; sys.modules['temporalio'] = None; import autoscaler.integrations.temporal"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install 'workforce-autoscaler[temporal]'" in result.stderr.splitlines()[-1]

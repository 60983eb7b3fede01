"""An unexpected error in a background task is logged, and leaves no container stuck."""

import asyncio
from contextlib import asynccontextmanager

import httpx
import pytest

from autoscaler._util.tasks import cancel_all
from autoscaler.managers.cluster.handles import ApplicationRecord, ContainerHandle
from autoscaler.managers.cluster.throttle import CallThrottle
from autoscaler.managers.nomad.allocations import Allocation
from autoscaler.managers.nomad.api import Api
from autoscaler.managers.nomad.endpoint import Endpoint, find_endpoint
from autoscaler.managers.nomad.options import Options
from autoscaler.managers.nomad.tracker import OPENED, Tracker
from autoscaler.model.protocol import (
    ContainerRequest,
    ContainerState,
    ContainerStatus,
    ExitStatus,
    Launch,
    Registration,
)

STARTED = {"Type": "Started"}


@pytest.fixture
def replies(monkeypatch):
    """What Nomad answers, in order: responses, or exceptions to raise. After those, every request succeeds."""
    queue = []

    def answer(request):
        reply = queue.pop(0) if queue else httpx.Response(200, json=[], headers={"X-Nomad-Index": "1"})
        if isinstance(reply, Exception):
            raise reply
        return reply

    transport = httpx.MockTransport(answer)
    monkeypatch.setattr(Endpoint, "client", lambda _: httpx.AsyncClient(base_url="http://nomad", transport=transport))
    return queue


@asynccontextmanager
async def tracking(count):
    application = ApplicationRecord(Registration("app", "pool", 1, "controller"))
    for number in range(1, count + 1):
        request = ContainerRequest(number, Launch("etl", ("true",)), number, 1, 64)
        application.handles[number] = ContainerHandle(
            number, request, ContainerStatus(number, ContainerState.REQUESTED)
        )
    tracker = Tracker(Api(find_endpoint(Options(), {})), application, CallThrottle(), lambda: None)
    try:
        yield tracker, *application.handles.values()
    finally:
        await tracker.close()


def allocation(number, *events, **fields):
    return Allocation(
        {
            "ID": f"allocation-{number}",
            "JobID": f"autoscaler-app~{number}",
            "NodeID": "a",
            "DesiredStatus": "run",
            "ClientStatus": "running",
            "AllocatedResources": {"Tasks": {"worker": {"Memory": {"MemoryMB": 64}}}, "Shared": {}},
            "TaskStates": {"worker": {"Events": list(events)}},
        }
        | fields
    )


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.001)


def logged(caplog):
    return [record.exc_info[0] for record in caplog.records if record.exc_info]


def test_an_unreadable_allocation_fails_its_container_and_no_other(replies, caplog):
    async def scenario():
        async with tracking(2) as (tracker, broken, healthy):
            tracker.on_allocations({1: [allocation(1, AllocatedResources={})], 2: [allocation(2)]})
            await until(lambda: OPENED in healthy.notes)
            assert (broken.exit.status, healthy.exit) == (ExitStatus.INVALID, None)
            assert "KeyError" in broken.exit.diagnostics

    asyncio.run(scenario())
    assert logged(caplog) == [KeyError]


def test_a_worker_that_may_be_running_ends_only_with_its_allocation_even_if_that_is_unreadable(replies, caplog):
    async def scenario():
        async with tracking(1) as (tracker, handle):
            handle.note(**{OPENED: "yes"})
            for _ in range(2):
                tracker.on_allocations({1: [allocation(1, STARTED, AllocatedResources={})]})
            assert handle.exit is None
            ended = allocation(1, STARTED, {"Type": "Terminated"}, ClientStatus="complete")
            replies.append(httpx.Response(200, json=ended.fields))
            tracker.on_allocations({})
            await until(lambda: handle.exit)
            assert (handle.exit.status, handle.exit.raw_code) == (ExitStatus.ABORTED, None)

    asyncio.run(scenario())
    assert logged(caplog) == [KeyError]


def test_an_error_while_opening_the_gate_is_retried(replies, caplog):
    async def scenario():
        async with tracking(1) as (tracker, handle):
            replies.append(RuntimeError())
            tracker.on_allocations({1: [allocation(1)]})
            await until(lambda: "RuntimeError" in handle.report.waiting_for)
            await until(lambda: OPENED in handle.notes)

    asyncio.run(scenario())
    assert logged(caplog) == [RuntimeError]


def test_a_task_that_dies_is_started_again_by_the_next_listing(replies, caplog):
    def fail():
        raise RuntimeError

    async def scenario():
        async with tracking(1) as (tracker, handle):
            replies.append(httpx.Response(429))
            tracker.on_allocations({1: [allocation(1)]})
            # The task reports the 429 as a waiting reason, from outside its retried call.
            working, handle.changed = handle.changed, fail
            await until(lambda: logged(caplog))
            handle.changed = working
            tracker.on_allocations({1: [allocation(1)]})
            await until(lambda: OPENED in handle.notes)

    asyncio.run(scenario())
    assert logged(caplog) == [RuntimeError]


def test_a_watch_logs_an_error_that_follows_an_outage_and_continues(replies, caplog):
    replies.extend([httpx.Response(503), RuntimeError(), RuntimeError()])

    async def scenario():
        listings = asyncio.Queue()
        watch = asyncio.create_task(Api(find_endpoint(Options(), {})).watch("nodes", {}, listings.put))
        await until(listings.qsize)
        await cancel_all([watch])

    asyncio.run(scenario())
    assert logged(caplog) == [RuntimeError]

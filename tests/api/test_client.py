"""The Control service, over real gRPC."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2

from autoscaler import AsyncClient, AutoscalerError, Client, Directive, Refused, WaitTimeout, WorkerFailed
from autoscaler.v1 import control_pb2 as pb
from autoscaler.v1.control_pb2_grpc import ControlServiceStub
from tests.support.service import SLEEPERS, Service
from tests.support.waiting import PATIENCE, wait_until

POOL = (
    SLEEPERS
    + """max_workers = 10
[profiles.once]
command = ["sh", "-c", "echo out $AUTOSCALER_ATTEMPT; echo err >&2"]
[profiles.broken]
command = ["sh", "-c", "seq 5000 | sed s/$/é/ >&2; exit 3"]
max_failures = 1
[profiles.crowd]
basis = "etl"
memory = "2GiB"
max_workers = 1000000
[manager]
memory = "2GiB"
"""
)


@pytest.fixture
def service(tmp_path, processes):
    with Service(tmp_path, POOL) as running:
        yield running


@pytest.fixture
def stub(service):
    # A fixed window keeps gRPC from buffering megabytes for a reader that has stalled.
    with grpc.insecure_channel(service.addresses[0], [("grpc.http2.bdp_probe", 0)]) as channel:
        yield ControlServiceStub(channel)


def test_a_client_has_a_pools_methods(service, processes):
    client = service.client
    assert client.scale("etl", 2).set_point == 2
    receipts = client.apply("once=1", Directive("big", 1, basis="etl", add=[("memory", "128m"), ("memroy", "1")]))
    assert "did you mean 'memory'" in receipts[1].notes[0]
    client.wait_ready()
    client.wait_done("once")
    assert [worker.memory_mb for worker in client.status().profiles["big"].workers] == [128]

    client.rerun("once")
    client.wait_done("once")
    assert {(line.text, line.stderr) for line in client.logs("once-0")} == {("out 2", False), ("err", True)}

    client.report_worker("etl-0", busy=True)
    assert client.explain("etl-0").worker.state == "busy"
    client.remove("big")
    client.wait_ready()
    assert "big" not in client.status().profiles
    with pytest.raises(Refused, match="no profile 'big'"):
        client.wait_done("big")
    assert len(processes.workers()) == 2


def test_errors_keep_their_class_and_reason(service):
    client = service.client
    with pytest.raises(Refused, match="did you mean 'etl'") as refusal:
        client.scale("etk", 1)
    assert refusal.value.reason == "UNKNOWN_PROFILE"
    client.scale("broken", 1)
    with pytest.raises(WorkerFailed, match=r"(?s)broken-0 .*code 3.*5000é$"):
        client.wait_done("broken")
    client.scale("crowd", 2)
    with pytest.raises(WaitTimeout, match=r"crowd has [01] of 2 workers ready, and waits on"):
        client.wait_ready("crowd", timeout=0.2)


def test_refusals_have_standard_codes_and_a_machine_readable_reason(stub):
    stub.Scale(pb.ScaleRequest(profile="etl", set_point=0, timestamp=10, request_id="used"))
    cases = [
        ({"profile": "nope"}, "NOT_FOUND", "UNKNOWN_PROFILE"),
        ({"profile": "etl", "set_point": None}, "INVALID_ARGUMENT", "INVALID_ARGUMENT"),
        ({"profile": "no name"}, "INVALID_ARGUMENT", "INVALID_ARGUMENT"),
        ({"profile": "etl", "timestamp": 9}, "FAILED_PRECONDITION", "STALE_TIMESTAMP"),
        ({"profile": "etl", "timestamp": 10, "set_point": 1}, "ALREADY_EXISTS", "CONFLICTING_TIMESTAMP"),
        ({"profile": "etl", "set_point": 11}, "OUT_OF_RANGE", "OVER_MAX_WORKERS"),
        ({"profile": "etl", "ttl_seconds": float("nan")}, "INVALID_ARGUMENT", "INVALID_ARGUMENT"),
        ({"profile": "etl", "request_id": "used"}, "ALREADY_EXISTS", "REQUEST_ID_REUSED"),
    ]
    for fields, code, reason in cases:
        with pytest.raises(grpc.RpcError) as failure:
            stub.Scale(pb.ScaleRequest(**{"set_point": 0, **fields}))
        status = status_pb2.Status.FromString(dict(failure.value.trailing_metadata())["grpc-status-details-bin"])
        info = error_details_pb2.ErrorInfo.FromString(status.details[0].value)
        assert (failure.value.code().name, info.reason) == (code, reason)


def test_a_retry_by_request_id_does_not_undo_a_later_call(service, stub):
    request = pb.ApplyRequest(directives=[pb.Directive(text="etl=3")], request_id="first")
    first = stub.Apply(request)
    service.client.scale("etl", 1)
    assert stub.Apply(request) == first
    assert service.client.status().profiles["etl"].set_point == 1


def test_a_wait_and_an_event_stream_survive_a_crash(service):
    client = service.client
    client.apply("gated=1,etl+(health=report)")
    events = client.events(follow=True)
    seen = list(islice(events, 2))
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(client.wait_ready, "gated")
        wait_until(lambda: client.explain("gated-0").worker.native_id)
        service.kill()
        service.start()
        client.report_worker("gated-0", healthy=True)
        waiting.result(PATIENCE)
    while seen[-1].kind != "ready":
        seen.append(next(events))
    client.stop()
    seen += events
    assert [event.sequence for event in seen] == list(range(1, len(seen) + 1))
    assert seen[-1].message == "gated-0 was stopped"
    assert service.wait() == 0


def test_a_subscriber_that_reads_nothing_stalls_nobody_and_is_told_of_the_gap(service, stub):
    stalled = stub.StreamEvents(pb.StreamEventsRequest(follow=True))
    next(stalled)
    name = "p" * 100
    service.client.apply(f"{name}=0,etl+()")
    # Enough to fill gRPC's buffers and then overflow the event log.
    for _ in range(4):
        service.client.apply(*(f"{name}={count % 2}" for count in range(1, 10_001)))
    service.client.scale("etl", 1)
    service.client.wait_ready("etl")
    assert any(event.kind == "gap" for reply in stalled for event in reply.events)


def test_a_status_larger_than_a_message_comes_whole(service, stub):
    name = "p" * 100
    service.client.apply(f"{name}=30000,crowd+()")
    sizes = [part.ByteSize() for part in stub.GetStatus(pb.GetStatusRequest(workers=True))]
    assert sum(sizes) > 4 << 20 > max(sizes)
    assert [worker.index for worker in service.client.status().profiles[name].workers] == list(range(30_000))


def test_the_asyncio_client(service):
    async def drive():
        async with AsyncClient(service.addresses[0]) as client:
            await client.scale("etl", 2)
            await client.wait_ready("etl")
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.wait_done("etl"), 0.1)
            await client.preempt("etl-1")
            return await anext(event async for event in client.events(follow=True) if event.kind == "exited")

    event = asyncio.run(drive())
    assert (event.worker, event.cause, event.next_memory_mb, event.set_point) == ("etl-1", "preempted", 64, None)


def test_a_client_gives_up_on_a_service_that_is_not_there(tmp_path):
    with Client(state_dir=tmp_path, retry_for=0.1) as client:
        for call in (client.status, client.wait_ready, lambda: next(client.events(follow=True)), client.stop):
            with pytest.raises(AutoscalerError, match="cannot be reached") as failure:
                call()
            assert failure.value.reason == "UNAVAILABLE"


def test_a_service_that_takes_no_calls_is_not_reported_as_absent(tmp_path):
    """The listener acts like a paused service. Its backlog is full, so gRPC fails at once rather than after 20 s."""
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as queued:
        listener.bind(path := str(tmp_path / "s"))
        listener.listen(0)
        queued.connect(path)
        with Client(f"unix:{path}", retry_for=0.1) as client, pytest.raises(AutoscalerError, match="is running at"):
            client.status()

"""A service rarely runs the garbage collector, but still frees the memory of failed calls."""

import asyncio
import gc

import grpc
import psutil
import pytest

from autoscaler._util.gc import collect_garbage_seldom, expect_garbage
from autoscaler.model.endpoint import Endpoint
from autoscaler.rpc.server import create_server
from autoscaler.v1.control_pb2 import ScaleRequest
from autoscaler.v1.control_pb2_grpc import ControlServiceStub
from tests.support.service import Service
from tests.support.waiting import PATIENCE

MIB = 1024 * 1024


@pytest.fixture
def fresh_collector():
    thresholds, callbacks = gc.get_threshold(), gc.callbacks[:]
    gc.callbacks.clear()
    yield
    gc.callbacks[:] = callbacks
    gc.set_threshold(*thresholds)


def test_refused_calls_do_not_pile_up_in_a_service(tmp_path, processes):
    request = ScaleRequest(profile="etl", set_point=1, request_id="x" * (MIB // 2))
    with Service(tmp_path) as service, grpc.insecure_channel(service.addresses[0]) as channel:
        process, stub = psutil.Process(service.process.pid), ControlServiceStub(channel)
        before = process.memory_info().rss
        for _ in range(400):
            with pytest.raises(grpc.RpcError, match="request_id"):
                stub.Scale(request, timeout=PATIENCE)
        assert process.memory_info().rss - before < 150 * MIB


def test_a_server_collects_the_garbage_of_its_calls(tmp_path, fresh_collector, monkeypatch):
    async def call_many_times():
        tmp_path.chmod(0o700)
        server, address = create_server(Endpoint(f"unix:{tmp_path}/s"))
        await server.start()
        async with grpc.aio.insecure_channel(address) as channel:
            gc.collect(0)
            before = gc.get_stats()
            for _ in range(500):
                with pytest.raises(grpc.RpcError):
                    await channel.unary_unary("/no/method")(b"", timeout=PATIENCE)
        await server.stop(None)
        return before

    monkeypatch.setattr("autoscaler.rpc.server._CALLS_PER_COLLECTION", 250)
    collect_garbage_seldom()
    assert asyncio.run(call_many_times()) != gc.get_stats()


def test_only_the_next_collection_is_brought_forward(fresh_collector):
    collect_garbage_seldom()
    seldom = gc.get_threshold()
    gc.collect(0)
    expect_garbage()
    assert gc.get_threshold() < seldom
    gc.collect(0)
    assert gc.get_threshold() == seldom


def test_a_hosts_collector_is_left_as_it_is(fresh_collector):
    gc.set_threshold(1234)
    expect_garbage()
    assert gc.get_threshold()[0] == 1234

"""One client cannot exhaust a server's resources, or block another client."""

from contextlib import closing, suppress

import grpc
import pytest

from autoscaler.controller.resource_manager.client import ManagerClient
from autoscaler.model.endpoint import Endpoint
from autoscaler.model.errors import AutoscalerError
from autoscaler.model.protocol import AllocateBatch, ContainerRequest, Launch, Registration
from autoscaler.rpc.connection import Connection
from autoscaler.rpc.endpoints import MAX_MESSAGE_BYTES
from autoscaler.rpc.server import MAX_OPEN_STREAMS
from autoscaler.v1 import control_pb2, control_pb2_grpc
from tests.rpc.servers import calling
from tests.support.manager import Manager
from tests.support.service import Service
from tests.support.waiting import PATIENCE, wait_until
from tests.support.workers import shell

# Far more than gRPC's buffers hold for a reader that has stopped.
FLOOD = "yes $(printf %01000d 0) | head -c 30000000"


@pytest.fixture
def address(kind, tmp_path, processes):
    with kind.serving(tmp_path) as address:
        yield address


def test_an_oversized_message_is_refused(kind, address):
    with calling(kind, address) as caller:
        with pytest.raises(AutoscalerError, match=r"too large.*larger than max"):
            caller.unary("x" * MAX_MESSAGE_BYTES)
        assert caller.is_served()


def test_streams_are_limited_and_freed_when_their_caller_disconnects(kind, address):
    with calling(kind, address) as caller:
        with calling(kind, address) as greedy:
            assert greedy.unary()
            streams = greedy.stream(MAX_OPEN_STREAMS)
            with pytest.raises(AutoscalerError, match=f"limit of {len(streams)} open streams"):
                caller.stream()
            assert caller.unary()

        def reopen():
            with calling(kind, address) as successor, suppress(AutoscalerError):
                return successor.stream(MAX_OPEN_STREAMS)

        wait_until(reopen)


def test_subscribers_that_hang_up_during_a_write_free_their_streams_and_log_no_error(tmp_path, processes):
    # The event log is larger than this flow-control window, so each stream's first write blocks.
    narrow = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with Service(tmp_path) as service, grpc.insecure_channel(service.addresses[0], narrow) as channel:
        service.client.apply(*(f"{'p' * 90}{number}=0,etl+()" for number in range(20)))
        stub = control_pb2_grpc.ControlServiceStub(channel)
        for _ in range(2 * MAX_OPEN_STREAMS):
            stream = stub.StreamEvents(control_pb2.StreamEventsRequest(follow=True))
            assert stream.initial_metadata(), stream.details()
            stream.cancel()
    assert "ERROR" not in service.log.read_text()


def test_stalled_readers_hold_up_neither_a_manager_nor_its_workers(tmp_path, processes):
    with (
        Manager(tmp_path, "local") as manager,
        closing(ManagerClient(Endpoint(manager.address))) as client,
        closing(ManagerClient(Endpoint(manager.address))) as stalled,
    ):
        session, _ = client.register(Registration("app", "app", 1, "controller"))

        def run(container, script):
            request = ContainerRequest(container, Launch("job", shell(script)), 0, container, 256)
            client.allocate(session, AllocateBatch(requests=[request]))
            reports = (report for update in client.watch(session, 0, 1) for report in update.containers)
            return next(report.exit.status for report in reports if report.id == container and report.exit)

        assert run(1, "echo first") == 0
        watch, logs = stalled.watch(session, 0, 0.01), stalled.read_logs("app", 0, follow=True)
        next(iter(watch)), next(iter(logs))
        assert run(2, FLOOD) == 0
        assert manager.stop() == 0


def test_readers_of_logs_cannot_keep_a_controller_from_its_watch(tmp_path, processes):
    with Manager(tmp_path, "simulated") as manager, closing(ManagerClient(Endpoint(manager.address))) as client:
        session, _ = client.register(Registration("app", "app", 1, "controller"))
        launch = Launch("job", ("simulated",), {"SIMULATED_OUTPUT": "hello"})
        client.allocate(session, AllocateBatch(requests=[ContainerRequest(1, launch, 0, 1, 64)]))
        readers = [iter(client.read_logs("app", 1, follow=True)) for _ in range(MAX_OPEN_STREAMS)]
        assert all(next(reader).data for reader in readers)
        with pytest.raises(AutoscalerError, match="open streams"):
            next(iter(client.read_logs("app", 1, follow=True)))
        assert next(iter(client.watch(session, 0, 1))).snapshot


def test_a_stalled_reader_holds_up_neither_a_service_nor_its_workers(tmp_path, processes):
    gate = tmp_path / "gate"
    script = f"echo first; until [ -e {gate} ]; do sleep 0.05; done; {FLOOD}"
    pool_file = f"[profiles.etl]\ncommand = ['sh', '-c', '{script}']\nmemory = '256MiB'\nworkers = 1\n"
    with (
        Service(tmp_path, pool_file) as service,
        closing(Connection(Endpoint(service.addresses[0]), "the service")) as stalled,
    ):
        service.client.wait_ready(timeout=PATIENCE)
        stub = control_pb2_grpc.ControlServiceStub(stalled.channel)
        logs = stub.StreamLogs(control_pb2.StreamLogsRequest(worker="etl-0", follow=True))
        events = stub.StreamEvents(control_pb2.StreamEventsRequest(follow=True))
        next(logs), next(events)
        gate.touch()
        service.client.wait_done(timeout=PATIENCE)
        service.client.stop()
        assert service.wait() == 0

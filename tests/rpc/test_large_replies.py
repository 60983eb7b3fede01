"""However large a pool is, no message exceeds the 4 MiB that a gRPC client accepts by default."""

from contextlib import closing

import grpc
import pytest

from autoscaler import Pool, Profile
from autoscaler.model.protocol import ContainerExit, ContainerState, ContainerStatus, ExitStatus, Node
from autoscaler.rpc.endpoints import MAX_MESSAGE_BYTES
from autoscaler.v1 import control_pb2, control_pb2_grpc
from autoscaler.v1 import resource_manager_pb2 as manager_pb2
from autoscaler.v1.resource_manager_pb2_grpc import ResourceManagerServiceStub
from tests.controller.resource_manager.faulty_manager import FaultyManager
from tests.support.service import Service
from tests.support.waiting import PATIENCE, wait_until

# Long values make the replies large, since enough workers to do so would take too long to start.
WORKERS = 600
WIDE = "x" * 10_000


@pytest.fixture(scope="module")
def manager(tmp_path_factory):
    with closing(FaultyManager(tmp_path_factory.mktemp("manager"))) as manager:
        manager.backend.native_id = WIDE
        yield manager


@pytest.fixture(scope="module")
def service(manager, tmp_path_factory):
    pool_file = (
        f'[manager]\nkind = "grpc"\naddress = "{manager.endpoint.address}"\n'
        f'[profiles.w]\ncommand = "work"\nworkers = {WORKERS}\n'
    )
    with Service(tmp_path_factory.mktemp("service"), pool_file) as service:
        service.client.wait_ready(timeout=PATIENCE)
        yield service


@pytest.fixture
def control(service):
    with grpc.insecure_channel(service.addresses[0]) as channel:
        yield control_pb2_grpc.ControlServiceStub(channel)


def is_over_the_limit(parts):
    return sum(part.ByteSize() for part in parts) > MAX_MESSAGE_BYTES


def test_a_status_of_many_workers_and_nodes(manager, service, control):
    nodes = [Node(f"node-{number}", labels={"note": WIDE}) for number in range(WORKERS)]
    manager.call(lambda: [manager.servicer.table.node_changed(node) for node in nodes])
    wait_until(lambda: len(service.client.status().nodes) > len(nodes))

    parts = list(control.GetStatus(control_pb2.GetStatusRequest(workers=True), timeout=PATIENCE))
    workers = [worker for part in parts for piece in part.profiles for worker in piece.workers]
    assert is_over_the_limit(workers)
    assert is_over_the_limit(node for part in parts for node in part.nodes)
    assert [worker.index for worker in workers] == list(range(WORKERS))
    assert [worker.index for worker in service.client.status().profiles["w"].workers] == list(range(WORKERS))


def test_a_snapshot_and_an_inventory(manager, service):
    (application,) = manager.servicer.table.applications.values()
    session = manager_pb2.Session(
        application_id=application.id, epoch=application.epoch, incarnation=application.incarnation
    )
    with grpc.insecure_channel(manager.endpoint.address) as channel:
        stub, snapshot = ResourceManagerServiceStub(channel), []
        for part in stub.Watch(manager_pb2.WatchRequest(session=session), timeout=PATIENCE):
            snapshot.append(part)
            if not part.more:
                break
        request = manager_pb2.ReadInventoryRequest(application_id=application.id)
        inventory = list(stub.ReadInventory(request, timeout=PATIENCE))
    for parts in (snapshot, inventory):
        assert is_over_the_limit(parts)
        assert sum(len(part.containers) for part in parts) >= WORKERS
    assert not service.client.audit()


def test_events_and_an_explanation_after_exits_with_long_diagnostics(manager, service, control):
    def lose(keys, diagnostics):
        for key in keys:
            del manager.backend.live[key]
            exit = ContainerExit(ExitStatus.ABORTED, diagnostics=f"first {diagnostics} last")
            report = ContainerStatus(key.container_id, ContainerState.ENDED, "node", exit=exit)
            manager.servicer.table.container_changed(key.application_id, report)

    def lose_all():
        first, *others = manager.backend.live
        lose([first], "é" * MAX_MESSAGE_BYTES)
        lose(others, WIDE)

    manager.call(lose_all)
    wait_until(lambda: service.client.status(workers=False).profiles["w"].replacements == {"lost": WORKERS})
    service.client.wait_ready(timeout=PATIENCE)

    last_exit = control.Explain(control_pb2.ExplainRequest(worker="w-0"), timeout=PATIENCE).worker.last_exit
    assert "first é" in last_exit
    assert "é last" in last_exit
    parts = control.StreamEvents(control_pb2.StreamEventsRequest(), timeout=PATIENCE)
    assert sum(event.kind == "exited" for part in parts for event in part.events) == WORKERS


def test_the_launches_of_many_profiles_with_large_environments(tmp_path):
    profiles = {f"p{number}": Profile("work", env={"WIDE": "世" * 40_000}, workers=1) for number in range(50)}
    with closing(FaultyManager(tmp_path)) as manager, Pool(profiles, manager=manager.table) as pool:
        pool.wait_ready(timeout=PATIENCE)
        assert sum(len(each.launch.env["WIDE"].encode()) for each in manager.backend.live.values()) > MAX_MESSAGE_BYTES

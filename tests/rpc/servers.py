"""Runs the Control and ResourceManager services behind one test interface, and issues certificates for them."""

from contextlib import closing, contextmanager

import trustme
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from autoscaler.model.endpoint import Endpoint
from autoscaler.rpc.connection import Connection
from autoscaler.v1 import control_pb2, control_pb2_grpc, resource_manager_pb2, resource_manager_pb2_grpc
from tests.support.manager import Manager
from tests.support.service import SLEEPERS, Service
from tests.support.waiting import PATIENCE

TOKEN = "a-token-that-is-long-enough"
ANY_PORT = "127.0.0.1:0"


class Authority:
    def __init__(self, folder):
        self._folder, self._ca = folder, trustme.CA()
        self.ca_file = str(folder / "ca.pem")
        self._ca.cert_pem.write_to_path(self.ca_file)

    def issue(self, name):
        leaf = self._ca.issue_cert(name)
        files = {"cert_file": str(self._folder / f"{name}.pem"), "key_file": str(self._folder / f"{name}.key")}
        leaf.cert_chain_pems[0].write_to_path(files["cert_file"])
        leaf.private_key_pem.write_to_path(files["key_file"])
        return files


def as_flags(**settings):
    return [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]


class ControlKind:
    name = "autoscaler.v1.ControlService"

    def arguments(self, folder):
        (folder / "pool.toml").write_text(SLEEPERS)
        return ["serve", str(folder / "pool.toml"), "--state-dir", str(folder / "state")]

    @contextmanager
    def serving(self, folder, **settings):
        with Service(folder, SLEEPERS, *as_flags(**settings)) as service:
            yield service.addresses[-1]

    def unary(self, channel, padding="", **options):
        request = control_pb2.ScaleRequest(profile="etl", set_point=0, request_id=padding)
        return control_pb2_grpc.ControlServiceStub(channel).Scale(request, **options).HasField("receipt")

    def stream(self, channel, **options):
        """Opens a stream that stays open, and whose first message comes at once."""
        request = control_pb2.StreamEventsRequest(follow=True)
        return control_pb2_grpc.ControlServiceStub(channel).StreamEvents(request, **options)


class ManagerKind:
    name = "autoscaler.v1.ResourceManagerService"
    _session = None

    def arguments(self, folder):
        return ["manager", "simulated", "--state-dir", str(folder / "state")]

    @contextmanager
    def serving(self, folder, **settings):
        with Manager(folder, "simulated", *as_flags(**settings)) as manager:
            yield manager.address

    def unary(self, channel, padding="", **options):
        request = resource_manager_pb2.RegisterRequest(application_id="app", epoch=1, name=padding)
        reply = resource_manager_pb2_grpc.ResourceManagerServiceStub(channel).Register(request, **options)
        self._session = reply.session
        return reply.HasField("session")

    def stream(self, channel, **options):
        request = resource_manager_pb2.WatchRequest(session=self._session)
        return resource_manager_pb2_grpc.ResourceManagerServiceStub(channel).Watch(request, **options)


class Caller:
    def __init__(self, kind, connection):
        self._kind, self._connection = kind, connection
        self.channel = connection.channel
        self._options = {"metadata": connection.metadata, "timeout": 2 * PATIENCE}

    def unary(self, padding=""):
        with self._connection.translating_errors():
            return self._kind.unary(self.channel, padding, **self._options)

    def stream(self, count=1):
        """Opens `count` streams and returns them. They stay open until they are garbage-collected."""
        with self._connection.translating_errors():
            calls = [self._kind.stream(self.channel, **self._options) for _ in range(count)]
            for call in calls:
                next(call)
            return calls

    def reflection(self):
        stub = reflection_pb2_grpc.ServerReflectionStub(self.channel)
        request = reflection_pb2.ServerReflectionRequest(list_services="")
        with self._connection.translating_errors():
            (reply,) = stub.ServerReflectionInfo(iter([request]), **self._options)
        return [service.name for service in reply.list_services_response.service]

    def is_served(self):
        return self.unary() and self.stream() and self._kind.name in self.reflection()


@contextmanager
def calling(kind, address, **credentials):
    with closing(Connection(Endpoint(address, **credentials), "the server")) as connection:
        yield Caller(kind, connection)

"""Authentication on both services: private sockets, tokens, TLS and mutual TLS."""

import stat
from pathlib import Path

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from autoscaler import Pool, Profile
from autoscaler.model.errors import AutoscalerError, Reason
from tests.rpc.servers import ANY_PORT, TOKEN, as_flags, calling
from tests.support.cli import autoscaler
from tests.support.manager import Manager
from tests.support.service import SLEEPERS, Service
from tests.support.waiting import PATIENCE
from tests.support.workers import SLEEP


def test_the_default_is_a_socket_in_a_private_folder(kind, tmp_path):
    with kind.serving(tmp_path) as address, calling(kind, address) as caller:
        socket = Path(address.removeprefix("unix:"))
        assert socket.is_socket() and stat.S_IMODE(socket.parent.stat().st_mode) == 0o700
        assert caller.is_served()


class TestToken:
    @pytest.fixture(scope="class")
    @classmethod
    def address(cls, kind, token_file, tmp_path_factory):
        with kind.serving(tmp_path_factory.mktemp("server"), listen=ANY_PORT, token_file=token_file) as address:
            yield address

    def test_the_right_token_is_served(self, kind, address):
        with calling(kind, address, token=TOKEN) as caller:
            assert caller.is_served()

    @pytest.mark.parametrize("call", ["unary", "stream", "reflection"])
    @pytest.mark.parametrize("token", ["", TOKEN[:-1], TOKEN + "x"], ids=["missing", "short", "long"])
    def test_any_other_token_is_refused(self, kind, address, call, token):
        with calling(kind, address, token=token) as caller, pytest.raises(AutoscalerError, match="token") as caught:
            getattr(caller, call)()
        assert caught.value.reason is Reason.UNAUTHENTICATED and TOKEN[:-1] not in str(caught.value)

    def test_a_health_check_needs_no_token(self, kind, address):
        with calling(kind, address) as caller:
            reply = health_pb2_grpc.HealthStub(caller.channel).Check(health_pb2.HealthCheckRequest(service=kind.name))
        assert reply.status == health_pb2.HealthCheckResponse.SERVING

    def test_a_client_that_expects_tls_gets_tls_advice(self, kind, address, authority):
        assert "TLS" in error_message(kind, address, token=TOKEN, ca_file=authority.ca_file)


class TestTls:
    @pytest.fixture(scope="class")
    @classmethod
    def address(cls, kind, authority, token_file, tmp_path_factory):
        settings = {"listen": ANY_PORT, "token_file": token_file, **authority.issue("127.0.0.1")}
        with kind.serving(tmp_path_factory.mktemp("server"), **settings) as address:
            yield address

    def test_a_trusting_client_with_the_token_is_served(self, kind, address, authority):
        with calling(kind, address, token=TOKEN, ca_file=authority.ca_file) as caller:
            assert caller.is_served()

    def test_the_token_is_still_needed(self, kind, address, authority):
        assert "token" in error_message(kind, address, ca_file=authority.ca_file)

    def test_an_untrusted_server_is_not_called(self, kind, address, untrusted_authority):
        assert "not trusted" in error_message(kind, address, token=TOKEN, ca_file=untrusted_authority.ca_file)
        assert "not trusted" in error_message(kind, address, token=TOKEN, tls=True)

    def test_a_plaintext_client_gets_tls_advice(self, kind, address):
        assert "give a CA file" in error_message(kind, address, token=TOKEN)


class TestMutualTls:
    @pytest.fixture(scope="class")
    @classmethod
    def address(cls, kind, authority, tmp_path_factory):
        settings = {"listen": ANY_PORT, "ca_file": authority.ca_file, **authority.issue("127.0.0.1")}
        with kind.serving(tmp_path_factory.mktemp("server"), **settings) as address:
            yield address

    def test_a_client_with_a_certificate_is_served(self, kind, address, authority):
        with calling(kind, address, ca_file=authority.ca_file, **authority.issue("client.test")) as caller:
            assert caller.is_served()

    def test_a_missing_or_untrusted_certificate_is_refused(self, kind, address, authority, untrusted_authority):
        for certificate in ({}, untrusted_authority.issue("client.test")):
            assert "client certificate" in error_message(kind, address, ca_file=authority.ca_file, **certificate)


def test_a_certificate_for_another_name_is_not_accepted(kind, authority, token_file, tmp_path):
    with kind.serving(tmp_path, listen=ANY_PORT, token_file=token_file, **authority.issue("other.test")) as address:
        assert "another name" in error_message(kind, address, token=TOKEN, ca_file=authority.ca_file)


def test_a_pool_and_the_commands_carry_their_credentials(
    authority, untrusted_authority, token_file, tmp_path, processes
):
    """A command calls a service, which calls a manager, with mutual TLS and a token on both hops."""
    shared = {"ca_file": authority.ca_file, "token_file": str(token_file)}
    server = as_flags(listen=ANY_PORT, **shared, **authority.issue("127.0.0.1"))
    client = shared | authority.issue("client.test")
    with Manager(tmp_path, "simulated", *server) as manager:
        table = "".join(f'{key} = "{value}"\n' for key, value in (manager.table | client).items())
        with Service(tmp_path, f"[manager]\n{table}{SLEEPERS}", *server) as service:
            scale = ["scale", "etl", 2, "--address", service.addresses[-1]]
            assert autoscaler(*scale, *as_flags(**client)).returncode == 0
            service.client.wait_ready(timeout=PATIENCE)
            assert service.client.status().profiles["etl"].ready == 2

            result = autoscaler(
                *scale, "--retry-for=0.1", *as_flags(**client | {"ca_file": untrusted_authority.ca_file})
            )
            assert result.returncode == 1 and result.stderr.startswith("autoscaler: the service at"), result.stderr
            assert "not trusted" in result.stderr

        pool = Pool({"etl": Profile(command=SLEEP)}, manager=manager.table | client | {"token_file": ""})
        with pytest.raises(AutoscalerError, match="the token is missing or wrong"), pool:
            pass


def error_message(kind, address, **credentials):
    with calling(kind, address, **credentials) as caller, pytest.raises(AutoscalerError) as caught:
        caller.unary()
    return str(caught.value)

"""Addresses and credentials that are refused before anything listens or connects."""

import asyncio
import logging
import socket
from pathlib import Path

import grpc
import pytest

from autoscaler import Client
from autoscaler.cli.main import main
from autoscaler.model.endpoint import Endpoint
from autoscaler.model.errors import InvalidInput
from autoscaler.rpc.endpoints import read_pem, read_token
from autoscaler.rpc.server import create_server
from tests.rpc.servers import ANY_PORT, TOKEN, as_flags

BEYOND_LOOPBACK = "pool.invalid:7000"


@pytest.fixture
def no_sockets(monkeypatch):
    """If a check is broken, the test fails before anything is bound or dialled."""
    for module, name in ((grpc.aio, "server"), (grpc, "insecure_channel"), (grpc, "secure_channel")):
        monkeypatch.setattr(module, name, lambda *_, **__: pytest.fail("it was not refused"))


@pytest.fixture
def refusal(kind, no_sockets, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("AUTOSCALER_TOKEN", raising=False)
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    level = logging.getLogger("autoscaler").level

    def refusal(**settings):
        assert main([*kind.arguments(tmp_path), *as_flags(**settings)]) == 2
        return capsys.readouterr().err

    yield refusal
    logging.getLogger("autoscaler").setLevel(level)


def test_tcp_needs_a_token_or_client_certificates(refusal):
    assert "needs a token or client certificates" in refusal(listen=ANY_PORT)


def test_tls_alone_is_not_enough(refusal, authority):
    assert "needs a token or client certificates" in refusal(listen=ANY_PORT, **authority.issue("127.0.0.1"))


def test_beyond_loopback_needs_tls(refusal, token_file):
    assert "needs TLS" in refusal(listen=BEYOND_LOOPBACK, token_file=token_file)


def test_a_client_sends_nothing_in_the_clear_beyond_loopback(no_sockets):
    with pytest.raises(InvalidInput, match="needs TLS"):
        Client(BEYOND_LOOPBACK, token=TOKEN)


def test_client_certificates_need_tls(refusal, authority):
    assert "client certificates need TLS" in refusal(listen=ANY_PORT, ca_file=authority.ca_file)


def test_a_certificate_needs_its_key(refusal, authority):
    assert "together" in refusal(listen=ANY_PORT, cert_file=authority.ca_file)


def test_a_certificate_must_be_pem(refusal, token_file):
    assert "not a PEM file" in refusal(listen=ANY_PORT, cert_file=token_file, key_file=token_file)


def test_credentials_need_an_address_to_protect(refusal, token_file):
    assert "--listen" in refusal(token_file=token_file)


def test_a_short_token_is_refused(refusal, monkeypatch):
    monkeypatch.setenv("AUTOSCALER_TOKEN", "secret")
    assert "at least 16" in refusal(listen=ANY_PORT)


@pytest.mark.parametrize("address", ["7000", ":7000", "127.0.0.1:65536"])
def test_an_address_needs_a_host_and_a_port(refusal, address):
    assert "HOST:PORT" in refusal(listen=address)


@pytest.mark.parametrize(
    ("name", "message"),
    [("s", "others can open"), ("absent/s", "does not exist"), ("a%2Fs", "none of %"), ("s" * 100, "at most 100")],
    ids=["open", "absent", "escape", "long"],
)
def test_a_socket_needs_a_plain_path_in_a_private_folder(refusal, tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o755)
    assert message in refusal(listen=f"unix:open/{name}")


def test_a_socket_is_not_taken_from_its_server(refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as owner:
        owner.bind("taken")
        owner.listen()
        assert "already listens" in refusal(listen="unix:taken")


def test_a_port_in_use_or_a_mismatched_key_is_named(authority):
    async def listen(address, **files):
        create_server(Endpoint(address, TOKEN, **files))

    with socket.create_server(("127.0.0.1", 0)) as owner, pytest.raises(InvalidInput, match="that it is free"):
        asyncio.run(listen(f"127.0.0.1:{owner.getsockname()[1]}"))
    files = authority.issue("one.test") | {"key_file": authority.issue("two.test")["key_file"]}
    with pytest.raises(InvalidInput, match="the key belongs to the certificate"):
        asyncio.run(listen(ANY_PORT, **files))


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n"], ids=repr)
def test_a_token_file_may_come_from_any_editor(tmp_path, encoding, ending):
    (tmp_path / "token").write_bytes((TOKEN + ending).encode(encoding))
    assert read_token(Endpoint(ANY_PORT, "outranked", str(tmp_path / "token"))) == TOKEN


@pytest.mark.parametrize("encoding", ["latin-1", "utf-8-sig", "utf-16"])
def test_a_pem_file_may_come_from_any_editor(tmp_path, authority, encoding):
    certificate = Path(authority.ca_file).read_text()
    (tmp_path / "ca.pem").write_bytes(f"friendlyName: café\n{certificate}".encode(encoding))
    preamble, _, block = read_pem(str(tmp_path / "ca.pem")).decode().partition("\n")
    assert preamble.startswith("friendlyName: caf") and block == certificate


@pytest.mark.parametrize("content", ["", "\n", f"{TOKEN}\n{TOKEN}", f"{TOKEN}é"], ids=repr)
def test_a_bad_token_file_is_named_and_not_quoted_or_passed_over(tmp_path, content):
    (tmp_path / "token").write_text(content)
    with pytest.raises(InvalidInput, match="token: must be one word") as caught:
        read_token(Endpoint(ANY_PORT, "from-the-environment", str(tmp_path / "token")))
    assert TOKEN not in str(caught.value)

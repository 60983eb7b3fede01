"""The prober, against servers that answer as they are told."""

import asyncio
import queue
import socketserver
import threading
from concurrent.futures import Future
from contextlib import closing

import pytest

from autoscaler import AutoscalerError
from autoscaler.controller.health import probes
from autoscaler.controller.health.probes import Prober
from autoscaler.core.commands import WorkerHeartbeat
from autoscaler.core.state.effects import Probe
from tests.support.waiting import PATIENCE, wait_until

OK = b"HTTP/1.1 200 OK\r\n\r\n"


class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.requests.append(self.request.recv(4096))
        if self.server.answer is None:
            self.request.recv(1)
        else:
            self.request.sendall(self.server.answer)


@pytest.fixture
def server():
    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        server.answer, server.requests, server.address = OK, [], f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("answer", "healthy"),
    [
        pytest.param(OK + bytes(200_000), True, id="long"),
        pytest.param(b"HTTP/1.0 302 Found\r\nLocation: /other\r\n\r\n", True, id="redirect"),
        pytest.param(b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n" + OK, True, id="interim"),
        pytest.param(b"HTTP/1.1 404 Not Found\r\n\r\n", False, id="404"),
        pytest.param(b"x" * 100_000, False, id="not HTTP"),
        pytest.param(b"", False, id="hangs up"),
        pytest.param(None, False, id="silent"),
    ],
)
def test_an_http_probe_checks_the_status_of_one_request(server, monkeypatch, answer, healthy):
    if answer is None:
        monkeypatch.setattr(probes, "TIMEOUT", 0.2)
    server.answer = answer
    assert asyncio.run(probes.is_healthy(server.address, "/healthz")) is healthy
    assert [request.split()[:2] for request in wait_until(lambda: server.requests)] == [[b"GET", b"/healthz"]]


def test_changes_are_reported_until_they_are_taken_and_afresh_when_named_again(server):
    calls = queue.SimpleQueue()

    def execute(call):
        calls.put((call.command, future := Future()))
        return future

    def expect(healthy):
        report, future = calls.get(timeout=PATIENCE)
        assert report == WorkerHeartbeat("w-0", healthy, attempt=3)
        return future

    probe = Probe("w-0", 3, server.address, "/", 0.01)
    with closing(Prober(execute)) as prober:
        prober.update({7: probe})
        expect(True).set_exception(AutoscalerError("the disk is full"))
        expect(True).set_result([])
        wait_until(lambda: len(server.requests) > 5)
        assert calls.empty()
        server.answer = b""
        expect(False).set_result([])
        prober.update({7: probe})
        expect(False)
    assert "autoscaler-probes" not in [thread.name for thread in threading.enumerate()]

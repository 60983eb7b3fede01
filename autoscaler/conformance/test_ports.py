"""Tests the port that a manager gives to a worker that has health probes."""

from dataclasses import replace

import pytest

from autoscaler.conformance.application import wait_until
from autoscaler.conformance.subject import python

LISTEN = """
import os, socket
server = socket.create_server(("127.0.0.1", int(os.environ["AUTOSCALER_PORT"])))
print(server.getsockname()[1], flush=True)
time.sleep(3600)
"""


@pytest.mark.usefixtures("needs_ports")
def test_only_a_container_that_asks_has_an_address(app, subject):
    assert not app.running(app.ask()).address
    assert bool(app.running(app.ask(needs_port=True)).address) == subject.has_addresses


@pytest.mark.usefixtures("needs_ports")
def test_each_container_can_bind_the_port_in_its_address(app, subject):
    if not subject.has_addresses:
        pytest.skip("its containers cannot listen")
    requests = [app.request(needs_port=True) for _ in range(2)]
    app.allocate(requests=[replace(each, launch=replace(each.launch, command=python(LISTEN))) for each in requests])
    for request in requests:
        port = app.running(request.id).address.rpartition(":")[2]
        wait_until(lambda request=request, port=port: app.output(request.id) == f"{port}\n")

import socket
import urllib.error
import urllib.request
from contextlib import ExitStack

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from autoscaler import InvalidInput
from autoscaler.model.endpoint import Endpoint
from autoscaler.service.metrics import MetricsServer
from tests.support.service import SLEEPERS, Service
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("processes")

TOKEN = "a-long-enough-token"


def scrape(url, **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, headers=headers)) as response:
        return response.read().decode()


def test_metrics_follow_the_pool_and_hold_no_environment_values(tmp_path):
    with Service(tmp_path, SLEEPERS + 'env = { KEY = "hunter2" }', "--metrics", "127.0.0.1:0") as service:
        url = service.process.stdout.readline().split()[-1]
        service.client.scale("etl", 2)
        service.client.wait_ready()
        service.client.abort("etl-0")
        wait_until(lambda: service.client.explain("etl-0").worker.attempt == 2)
        service.client.wait_ready()
        text = scrape(url)
    samples = {
        (sample.name, *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert samples["autoscaler_healthy",] == 1
    assert samples["autoscaler_set_point", "etl"] == samples["autoscaler_workers", "etl", "running"] == 2
    assert samples["autoscaler_replacements_total", "etl", "lost"] == 1
    assert samples["autoscaler_memory_bytes", "etl"] == 64 << 20
    assert (samples["autoscaler_profile_version", "etl"], samples["autoscaler_rollout", "etl", "rolling"]) == (1, 0)
    assert "hunter2" not in text + service.log.read_text()


def test_no_port_is_open_unless_asked_for(tmp_path):
    with Service(tmp_path) as service:
        assert psutil.Process(service.process.pid).net_connections("inet") == []


def test_the_services_token_guards_the_metrics_too(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOSCALER_TOKEN", TOKEN)
    with Service(tmp_path, SLEEPERS, "--metrics", "127.0.0.1:0", "--listen", "127.0.0.1:0") as service:
        url = service.process.stdout.readline().split()[-1]
        with pytest.raises(urllib.error.HTTPError, match="401"):
            scrape(url)
        assert "autoscaler_healthy 1" in scrape(url, Authorization=f"Bearer {TOKEN}")


def test_a_burst_of_scrapers_waits_its_turn():
    with MetricsServer(Endpoint("127.0.0.1:0")) as server, ExitStack() as stack:
        scrapers = [stack.enter_context(socket.create_connection(server.server_address, 10)) for _ in range(50)]
        accepted = [stack.enter_context(server.get_request()[0]) for _ in scrapers]
        assert {each.getpeername() for each in accepted} == {each.getsockname() for each in scrapers}


def test_metrics_beyond_loopback_need_tls():
    with pytest.raises(InvalidInput, match="need TLS"):
        MetricsServer(Endpoint("0.0.0.0:0", TOKEN))

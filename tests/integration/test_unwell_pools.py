"""Every view of a served pool agrees that it is not well."""

import urllib.request

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from autoscaler import WaitTimeout
from tests.support.manager import Manager
from tests.support.service import SLEEPERS, Service
from tests.support.waiting import PATIENCE, wait_until

CONTROL = health_pb2.HealthCheckRequest(service="autoscaler.v1.ControlService")
SERVING, NOT_SERVING = health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING


def serve(folder, pool_file):
    return Service(folder, pool_file, "--metrics", "127.0.0.1:0")


def assert_unwell(service, words):
    """Waits for the problem, and returns the report's page."""
    wait_until(lambda: words in service.client.status().problem)
    assert words in service.cli("status").stdout
    with urllib.request.urlopen(service.process.stdout.readline().split()[-1], timeout=PATIENCE) as metrics:
        assert b"autoscaler_healthy 0" in metrics.read()
    with grpc.insecure_channel(service.addresses[0]) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        assert (health.Check(CONTROL).status, health.Check(health_pb2.HealthCheckRequest()).status) == (
            NOT_SERVING,
            SERVING,
        )
    page = report(service)
    assert "running, with a problem" in page and words in page
    return page


def report(service):
    path = service.state_dir.with_name("report.html")
    service.cli("report", "-o", path)
    return path.read_text()


def test_workers_that_have_all_failed_until_they_are_scaled_away(tmp_path):
    with serve(tmp_path, '[profiles.etl]\ncommand = "false"\nworkers = 2\nmax_failures = 1\n') as service:
        assert_unwell(service, "2 of 2 workers failed for good")
        with grpc.insecure_channel(service.addresses[0]) as channel:
            changes = health_pb2_grpc.HealthStub(channel).Watch(CONTROL, timeout=PATIENCE)
            assert next(changes).status == NOT_SERVING
            service.client.scale("etl", 0)
            assert any(change.status == SERVING for change in changes)
        assert not service.client.status().problem


def test_workers_that_never_reach_the_advertised_address(tmp_path):
    with serve(tmp_path, f'advertise = "127.0.0.1"\n{SLEEPERS}workers = 1\nhealth = "report"\n') as service:
        assert "No worker was ever ready" in assert_unwell(service, "no report has arrived at 127.0.0.1:")


def test_a_socket_for_reports_that_cannot_be_made(tmp_path):
    with serve(tmp_path, f'{SLEEPERS}health = "report"\n') as service:
        (service.state_dir / "reports.sock").mkdir()
        service.client.scale("etl", 1)
        assert_unwell(service, "workers cannot report on themselves")
        with pytest.raises(WaitTimeout, match="cannot report on themselves"):
            service.client.wait_ready(timeout=0)
        service.client.scale("etl", 0)
        wait_until(lambda: not service.client.status().problem)


def test_a_manager_that_has_gone_and_then_the_service_too(tmp_path):
    address = f"unix:{tmp_path}/manager.sock"
    with Manager(tmp_path, "local", "--listen", address, "--state-dir", tmp_path / "manager") as manager:
        with serve(tmp_path, f'[manager]\nkind = "grpc"\naddress = "{address}"\n{SLEEPERS}workers = 2\n') as service:
            service.client.wait_ready(timeout=PATIENCE)
            assert "still running (2)" in report(service)
            manager.kill()

            assert "still running" not in assert_unwell(service, "cannot be reached")
            profile = service.client.status().profiles["etl"]
            assert (profile.ready, profile.states) == (0, {"unknown": 2})
            assert service.client.explain("etl-0").worker.health == "unknown"
            service.kill()
        assert "Workers may be gone" in report(service)

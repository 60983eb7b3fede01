from contextlib import closing

import pytest

from autoscaler.conformance.application import Application
from autoscaler.controller.resource_manager.client import ManagerClient
from autoscaler.managers.cluster import backend, throttle
from autoscaler.managers.server import serve
from autoscaler.model.errors import AutoscalerError, Reason
from tests.conformance.subjects import InMemory
from tests.managers.cluster.bench import Bench
from tests.support.waiting import wait_until


@pytest.fixture
def bench(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(throttle, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(throttle, "LONGEST_PAUSE", 0.05)
    monkeypatch.setattr(backend, "_FINISH_TIMEOUT", 0)
    monkeypatch.setattr(serve, "_TIME_TO_REPORT", 0)
    with closing(Bench(tmp_path / "manager")) as bench:
        yield bench
    assert not [record for record in caplog.get_records("call") if record.name == "asyncio"]


@pytest.fixture
def app(bench):
    bench.start()
    app = Application(ManagerClient(bench.endpoint), InMemory())
    yield app
    app.client.close()


@pytest.fixture
def restart(bench, app):
    """Stops the manager, runs `meanwhile`, starts another manager, and registers with it."""

    def restart(meanwhile=lambda: None, **changes):
        bench.stop()
        bench.cluster.faults.clear()
        bench.cluster.reporting = True
        bench.do(meanwhile)
        bench.start()
        app.client.close()
        app.client, app.reports = ManagerClient(bench.endpoint), {}
        wait_until(lambda: registers(changes))

    def registers(changes):
        """Like a controller, it tries again while a revived application's earlier containers are ending."""
        try:
            app.register(**changes)
        except AutoscalerError as error:
            if error.reason is not Reason.UNAVAILABLE or not changes.get("revive"):
                raise
            return False
        return True

    return restart

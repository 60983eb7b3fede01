"""The manager that a pool starts for itself writes its unexpected errors to `manager.log`."""

from tests.support.service import Service
from tests.support.waiting import wait_until

FAULT = """
from autoscaler.managers.local.supervisor import Supervisor

def start(*arguments):
    raise RuntimeError("injected fault")

Supervisor.start = start
"""


def test_an_unexpected_error_reaches_the_log_and_the_workers_history(tmp_path, monkeypatch, processes):
    (tmp_path / "sitecustomize.py").write_text(FAULT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Service(tmp_path) as service:
        service.client.scale("etl", 1)
        log = service.state_dir / "manager" / "manager.log"
        wait_until(lambda: "RuntimeError: injected fault" in log.read_text())
        wait_until(lambda: "RuntimeError: injected fault" in str(service.client.explain("etl-0")))

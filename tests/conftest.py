from __future__ import annotations

import tempfile
from collections.abc import Iterator

import pytest

from tests.recovery.harness import Witnesses
from tests.support.processes import VARIABLE, Processes
from tests.support.waiting import wait_until


@pytest.fixture
def processes(monkeypatch: pytest.MonkeyPatch, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Processes]:
    """Marks whatever the test starts, fails it if any of that lives on, and keeps pools' logs in pytest's folder."""
    started = Processes()
    monkeypatch.setenv(VARIABLE, started.marker)
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("run")))
    monkeypatch.setattr(tempfile, "tempdir", None)
    try:
        yield started
        wait_until(lambda: not started.all())
    finally:
        started.kill_all()


@pytest.fixture
def witnesses(tmp_path, processes):
    """Fails the test if any worker was ever doubled, or ran an attempt twice."""
    witnesses = Witnesses(tmp_path / "evidence", processes)
    yield witnesses
    witnesses.check()

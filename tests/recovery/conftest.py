import pytest

from tests.recovery.harness import Witnesses


@pytest.fixture
def witnesses(tmp_path, processes):
    """Fails the test if any worker was ever doubled, or ran an attempt twice."""
    witnesses = Witnesses(tmp_path / "evidence", processes)
    yield witnesses
    witnesses.check()

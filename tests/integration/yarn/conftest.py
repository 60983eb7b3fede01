import pytest

from tests.integration.clusters.yarn_lab import YarnLab


@pytest.fixture
def lab(yarn, tmp_path, monkeypatch):
    for name, value in yarn.environment.items():
        monkeypatch.setenv(name, value)
    return YarnLab(tmp_path, yarn)

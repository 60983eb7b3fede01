import pytest


@pytest.fixture(autouse=True)
def environment(nomad, monkeypatch):
    for name, value in nomad.environment.items():
        monkeypatch.setenv(name, value)

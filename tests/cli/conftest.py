import pytest

from tests.support.terminal import Terminal


@pytest.fixture
def terminal():
    with Terminal() as terminal:
        yield terminal

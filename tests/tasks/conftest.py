import pytest

from autoscaler import Executor


@pytest.fixture(scope="module")
def shared():
    """One executor for the tests that leave it as they found it, since starting one is most of a test's time."""
    with Executor(2) as executor:
        yield executor

"""The public conformance suite, on each backend that needs no cluster."""

import pytest

from autoscaler.conformance.suite import *  # noqa: F403
from tests.conformance.subjects import InMemory, Local, Simulated


@pytest.fixture(scope="module", params=(Local(), Simulated(), InMemory()), ids=lambda each: each.kind)
def subject(request):
    return request.param

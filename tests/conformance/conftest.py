import pytest

from tests.conformance.fixtures import *  # noqa: F403
from tests.conformance.subjects import SUBJECTS


@pytest.fixture(scope="module", params=SUBJECTS, ids=lambda each: each.kind)
def subject(request):
    return request.param

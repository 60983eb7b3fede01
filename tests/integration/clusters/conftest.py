"""Each kind's tests run in a pytest process of their own, chosen with `-k KIND`, so that its cluster starts once."""

import secrets

import pytest

from tests.integration.clusters.yarn_lab import YarnLab

KINDS = ("yarn",)


@pytest.fixture(scope="session")
def yarn_lab(yarn, tmp_path_factory):
    return YarnLab(tmp_path_factory.mktemp("shared"), yarn)


@pytest.fixture(scope="module", params=KINDS)
def lab(request):
    lab = request.getfixturevalue(f"{request.param}_lab")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in lab.environment.items():
            patch.setenv(name, value)
        yield lab


@pytest.fixture
def name():
    """For a pool."""
    return f"pool-{secrets.token_hex(4)}"

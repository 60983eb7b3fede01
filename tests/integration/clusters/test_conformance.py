"""The public conformance suite, on each real cluster. As one module, it starts one manager for each."""

from contextlib import contextmanager

import pytest

from autoscaler.conformance import Subject
from autoscaler.conformance.subject import POOL_NAME
from autoscaler.conformance.suite import *  # noqa: F403
from tests.support.waiting import wait_until


class OnCluster(Subject):
    def __init__(self, lab):
        self.lab, self.kind, self.small_mb = lab, lab.kind, lab.small_mb
        self.image = lab.profile_defaults.get("image", "")

    def config(self, folder):
        return self.lab.pool_file(POOL_NAME, {})

    @contextmanager
    def serving(self, folder):
        with super().serving(folder) as address:
            yield address
        wait_until(lambda: not self.lab.leftovers(POOL_NAME))


@pytest.fixture(scope="module")
def subject(lab):
    return OnCluster(lab)

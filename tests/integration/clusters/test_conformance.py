"""The whole of tests/conformance, on each real cluster. As one module, it starts one manager for each."""

from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import pytest

from autoscaler.model.endpoint import Endpoint
from tests.conformance import subjects
from tests.conformance.fixtures import *  # noqa: F403
from tests.support.manager import Manager
from tests.support.waiting import wait_until


class OnCluster(subjects.Subject):
    def __init__(self, lab):
        self.lab, self.kind, self.small_mb = lab, lab.kind, lab.small_mb
        self.image = lab.profile_defaults.get("image", "")

    @contextmanager
    def serving(self, folder):
        config = folder / "manager.toml"
        config.write_text(self.lab.pool_file(subjects.POOL_NAME, {}))
        with Manager(folder, self.kind, "--config", config, "--state-dir", folder / "state") as manager:
            yield Endpoint(manager.address)
        wait_until(lambda: not self.lab.leftovers(subjects.POOL_NAME))


@pytest.fixture(scope="module")
def subject(lab):
    return OnCluster(lab)


for path in sorted(Path(subjects.__file__).parent.glob("test_*.py")):
    for key, value in vars(import_module(f"{subjects.__package__}.{path.stem}")).items():
        if key.startswith(("test_", "Test")):
            assert key not in globals(), f"two conformance tests are called {key}"
            globals()[key] = value

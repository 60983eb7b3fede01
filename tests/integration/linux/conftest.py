import sys
from pathlib import Path

import pytest

from tests.integration.linux.guest.machine import PATIENCE, ROOT, booted
from tests.integration.linux.guest.places import USERS, Trial


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.timeout(3 * PATIENCE))


@pytest.fixture(scope="session")
def guest(tmp_path_factory):
    with booted(tmp_path_factory.mktemp("guest")) as guest:
        # Python and the checkout may be in a home folder. The change stays in the guest.
        folders = {folder for path in (Path(sys.base_prefix), Path(sys.prefix), ROOT) for folder in path.parents}
        guest.run(f"chmod o+x {' '.join(map(str, folders))}")
        for name, uid in USERS.items():
            guest.run(f"useradd --uid {uid} --user-group --create-home --shell /bin/sh {name}")
        guest.run(f"loginctl enable-linger alice; systemctl start user@{USERS['alice']}")
        yield guest


@pytest.fixture
def trial(guest):
    trial = Trial(guest)
    yield trial
    trial.kill()

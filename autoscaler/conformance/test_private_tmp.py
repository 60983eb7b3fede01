"""Tests the temporary folder of a container with `private_tmp`."""

import os

import pytest

from autoscaler.conformance.application import wait_until

MAKE_FIXED_FOLDER = """
folder = os.environ["TMPDIR"]
assert os.environ["TMP"] == os.environ["TEMP"] == folder and not os.listdir(folder)
os.mkdir(folder + "/fixed")
print(folder, flush=True)
time.sleep(3600)
"""


@pytest.mark.usefixtures("needs_private_tmp")
def test_each_container_has_an_empty_temporary_folder_that_goes_with_it(app, start_python):
    containers = [start_python(MAKE_FIXED_FOLDER, private_tmp=True, env={"TMPDIR": "/tmp"}) for _ in range(2)]
    folders = [app.output(container).strip() for container in containers]
    app.finish(kill=True)
    # A folder that is on another machine, or in another file system's root, cannot be checked from here.
    wait_until(lambda: not any(os.path.exists(f"{folder}/fixed") for folder in folders))

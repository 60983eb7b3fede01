"""A state folder of format 1 must open in every later release. Never edit format_1.sql."""

import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.cli import AUTOSCALER, autoscaler

pytestmark = pytest.mark.usefixtures("processes")

# In the sample, "printed" is over, "torn" was being printed at offset 8, "held" waits, and "killed" was running.
JOB = ("-k", "--", "echo", ":::", "printed", "torn", "killed", "held")


@pytest.fixture
def folder(tmp_path):
    with closing(sqlite3.connect(tmp_path / "map.db")) as database:
        database.executescript(Path(__file__).with_name("format_1.sql").read_text())
    return tmp_path


@pytest.mark.parametrize(
    ("found", "added"),
    [
        ("printed\nstor", "ed torn\n"),
        ("printed\nstored torn\n", ""),
        ("another file\n", "stored torn\n"),
    ],
)
def test_a_resumed_job_completes_the_file_that_it_was_writing(folder, found, added):
    (folder / "output").write_text(found)
    with (folder / "output").open("a") as output:
        subprocess.run([*AUTOSCALER, "map", "--state-dir", folder, *JOB], stdout=output, check=True)
    assert (folder / "output").read_text() == f"{found}{added}killed\nstored held\n"


@pytest.mark.parametrize(("offset", "complaint"), [(63, "upgrade autoscaler"), (0, "not a database")])
def test_a_newer_or_damaged_state_is_refused_and_left_unchanged(folder, offset, complaint):
    content = bytearray((folder / "map.db").read_bytes())
    content[offset] += 1
    (folder / "map.db").write_bytes(content)
    result = autoscaler("map", "--state-dir", folder, *JOB)
    assert (result.returncode, complaint in result.stderr) == (1, True)
    assert (folder / "map.db").read_bytes() == content

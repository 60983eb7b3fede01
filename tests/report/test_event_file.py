import json

import pytest

from autoscaler.model.errors import InvalidInput
from autoscaler.report.event_file import read_event_file
from tests.report.runs import Run

RUN = Run(1).attempt(0, 512, "crashed", 100)
LINES = RUN.lines()


def read(tmp_path, content):
    path = tmp_path / "events.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_event_file(path)


def changed(**fields):
    return json.dumps({**json.loads(LINES[0]), **fields}) + "\n"


@pytest.mark.parametrize(
    "content",
    [
        pytest.param("".join(LINES), id="as saved"),
        pytest.param("\n".join(LINES).replace("\n", "\r\n").encode("utf-8-sig"), id="from Windows"),
        pytest.param("".join(LINES).encode("utf-16"), id="from PowerShell"),
        pytest.param(json.dumps([json.loads(line) for line in LINES], indent=2), id="an array"),
        pytest.param("".join(LINES[1:] + LINES[:3]), id="saves that overlap"),
        pytest.param("".join([changed(added_later=1), *LINES[1:]]), id="a later version"),
        pytest.param("".join([changed(sequence=float(RUN.events[0].sequence)), *LINES[1:]]), id="from a data frame"),
    ],
)
def test_the_same_events_are_read(tmp_path, content):
    assert read(tmp_path, content) == RUN.events


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it has no events"),
        (b"\xff\x00\x80", "not UTF-8"),
        (b"SQLite format 3\x00\x80", "it is a database; give its folder"),
        ("12:00:00 etl-0 started\n", "line 1: this is not an event"),
        (LINES[0] + LINES[1][:30], "line 2: this is not JSON; if it was cut short"),
        ('{"a":' * 5000, "line 1: this is not JSON"),
        ('{"outcome": "failed", "profiles": {}}', "a run's summary"),
        ('{"sequence": 1}', "it has no time"),
        (LINES[0] + changed(message="other"), "line 2: two different events"),
        (changed(time=float("nan")), "time: must be epoch seconds"),
        (changed(memory_mb=-1), "memory_mb: must be a whole number"),
        (changed(worker=["a"]), "worker: must be text"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(InvalidInput, match=message):
        read(tmp_path, content)

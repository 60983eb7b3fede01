"""What reaches `on_output`, and how a loss is reported."""

import shutil
import sys
import threading
from pathlib import Path

import pytest

from autoscaler import AutoscalerError, Pool, Profile
from autoscaler.api.output import LineSplitter, OutputRelay
from autoscaler.model.errors import Reason
from autoscaler.model.protocol import LogChunk
from tests.support.waiting import PATIENCE, wait_until
from tests.support.workers import python, shell

pytestmark = pytest.mark.usefixtures("processes")

# More than gRPC's buffers, the relay's queue and the manager's memory hold together.
COUNT, WIDTH = 4000, 10_000
FLOOD = {"w": Profile(python(f"for n in range({COUNT}): print(str(n).ljust({WIDTH}))"), workers=1)}


class StalledReader:
    def __init__(self):
        self.numbers, self.go_on = [], threading.Event()

    def __call__(self, line):
        self.go_on.wait(PATIENCE)
        self.numbers.append(int(line.text))


def test_a_slow_callback_gets_what_has_been_rotated_away_and_deleted():
    reader = StalledReader()
    with Pool(FLOOD, manager={"log_limit": "1MiB"}, on_output=reader) as pool:
        pool.wait_done(timeout=PATIENCE)
        shutil.rmtree(pool.status().log_location)
        reader.go_on.set()
    assert reader.numbers == list(range(COUNT))


@pytest.mark.parametrize("own_error", [None, KeyError()])
def test_a_manager_that_dies_with_output_unsent_is_an_error(processes, own_error):
    reader = StalledReader()
    with pytest.raises(KeyError if own_error else AutoscalerError) as raised, Pool(FLOOD, on_output=reader) as pool:
        pool.wait_done(timeout=PATIENCE)
        processes.managers()[0].kill()
        reader.go_on.set()
        if own_error:
            raise own_error
    assert "output is missing" in (raised.value.__notes__[0] if own_error else str(raised.value))
    assert own_error or raised.value.reason is Reason.OUTPUT_LOST
    pool.stop()  # The loss is reported once.


def test_a_callback_that_exits_or_stops_the_pool_still_gets_every_line(tmp_path):
    numbers = []

    def take(line):
        numbers.append(int(line.text))
        if len(numbers) == 1:
            pool.wait_done(timeout=PATIENCE)
            pool.stop()
            sys.exit()

    with (pool := Pool(FLOOD, on_output=take)):
        wait_until(lambda: pool.status().state == "stopped")
    assert numbers == list(range(COUNT))


def test_a_truncated_log_loses_no_line_and_goes_on(tmp_path):
    lines, gate = [], tmp_path / "gate"
    command = shell(f"echo first; until [ -e {gate} ]; do sleep 0.01; done; printf last")
    with Pool({"w": Profile(command, workers=1)}, on_output=lambda line: lines.append(line.text)) as pool:
        wait_until(lambda: lines)
        Path(pool.status().log_location, "w-0.1.out").write_text("")
        gate.touch()
        pool.wait_done(timeout=PATIENCE)
        assert [line.text for line in pool.logs("w-0")] == ["last"]
    assert lines == ["first", "last"]


@pytest.mark.parametrize("ending", ["\n", "\r\n", ""])
@pytest.mark.parametrize("cut", range(1, 6))
def test_an_overlong_line_is_cut_between_characters(cut, ending):
    text, splitter = "€" * 400_000, LineSplitter()
    data = (text + ending).encode()
    chunks = [LogChunk(1, "w", False, data[:-cut]), LogChunk(1, "w", False, data[-cut:], last=True)]
    pieces = [line.text for chunk in chunks for line in splitter.add(chunk)]
    assert len(pieces) == 2 and all(pieces) and "".join(pieces) == text


def test_a_worker_that_is_quiet_while_many_others_come_and_go_loses_nothing(monkeypatch):
    class Manager:
        def relay_logs(self, application_id, was_behind):
            yield LogChunk(1, "quiet", False, b"first\n", end_offset=6)
            yield from (LogChunk(each, "brief", False, b"x\n", last=True, end_offset=2) for each in range(2, 10))
            yield LogChunk(1, "quiet", False, b"last\n", end_offset=11)

    monkeypatch.setattr("autoscaler.api.output._REMEMBERED_ENDED_STREAMS", 3)
    lines = []
    relay = OutputRelay(Manager(), "application", lambda line: lines.append(line.text), resumes=False)
    relay.drain()
    assert (lines, relay.loss) == (["first", *"x" * 8, "last"], "")


def test_a_stream_that_breaks_just_after_the_callback_has_held_it_up_is_a_loss(monkeypatch):
    class Manager:
        is_closed = False

        def relay_logs(self, application_id, was_behind):
            if not lines:
                yield from (LogChunk(1, "w", False, b"x\n", end_offset=2 * n) for n in range(1, 1001))
                wait_until(lambda: len(lines) == 1000)
                yield LogChunk(1, "w", False, b"x\n", end_offset=2002)  # It was sent before the manager had a backlog.
            raise AutoscalerError("the manager is gone", Reason.UNAVAILABLE)

    monkeypatch.setattr("autoscaler.api.output._MOST_QUEUED_BYTES", 1)
    lines = []
    relay = OutputRelay(Manager(), "application", lines.append, resumes=False)
    relay.drain()
    assert len(lines) == 1001 and "output is missing" in relay.loss

"""Whatever text a record holds is read back as it was, and a row that is not a record is refused."""

import pytest

from autoscaler.controller import rows
from autoscaler.core.events import Event
from autoscaler.core.ledger import Container, Staff, StopReason, Worker
from autoscaler.core.profile import Spec
from autoscaler.core.resources import ContainerState


class Name(str):
    pass


@pytest.mark.parametrize("text", ["plain", "é 世 🙂", '"\\\n\0', "not UTF-8: \udcff", Name("a subclass")], ids=ascii)
def test_any_text_is_read_back(text):
    staff = Staff("etl", Spec())
    container = Container(1, 64, 0.1 + 0.2, ContainerState.RUNNING, text, stop_reason=StopReason.UPDATED)
    container.constraints = (text,)
    worker = Worker(staff, 0, container=container, failure=text, failure_times=(1.5,))
    event = Event(1, 2.5, "notice", text)
    worker_row, event_row = (row.encode().decode() for row in (rows.encode_worker(worker), rows.encode_event(event)))
    assert ascii(rows.decode_worker(staff, 0, worker_row)) == ascii(worker)
    assert rows.decode_event(event_row) == event


@pytest.mark.parametrize("row", ["", "[]", '{"attempt": "one"}', '{"other": 1}', '{"container": {"id": 1}}'])
def test_a_damaged_row_is_refused(row):
    with pytest.raises(ValueError):
        rows.decode_worker(Staff("etl", Spec()), 0, row)

"""A burst of events is counted in the log, and listed only at the debug level."""

import logging
from contextlib import closing

from autoscaler import Pool, Profile
from autoscaler.controller import loop
from autoscaler.model.events import Event
from tests.controller.resource_manager.faulty_manager import FaultyManager
from tests.support.waiting import PATIENCE


def test_the_bulk_of_a_burst_is_counted_but_never_a_warning(caplog):
    caplog.set_level(logging.INFO, "autoscaler")
    events = [Event(number, 0, "started", f"w-{number} started", worker=f"w-{number}") for number in range(1500)]
    loop._log([*events, Event(0, 0, "failed", "w-0 failed", worker="w-0"), Event(0, 0, "scaled", "w: scaled")])
    assert caplog.messages[:200] == [event.message for event in events[:200]]
    assert caplog.messages[200:-1] == ["w-0 failed", "w: scaled"]
    assert caplog.messages[-1].endswith(": 1,300 started")


def test_the_debug_level_lists_every_event(caplog, tmp_path):
    caplog.set_level(logging.DEBUG, "autoscaler")
    with (
        closing(FaultyManager(tmp_path)) as manager,
        Pool({"w": Profile("work", workers=300)}, manager=manager.table) as pool,
    ):
        pool.wait_ready(timeout=PATIENCE)
    assert sum(" started with " in message for message in caplog.messages) == 300

import pytest

from autoscaler.managers.nomad.allocations import Allocation, container_exit
from autoscaler.model.protocol import ExitStatus

STARTED, KILLING = {"Type": "Started"}, {"Type": "Killing", "DisplayMessage": "Sent interrupt"}
EVICT = {"DesiredStatus": "evict"}
DRAIN = {"DesiredStatus": "stop", "DesiredTransition": {"Migrate": True}}
LOST = {"DesiredStatus": "stop", "ClientStatus": "lost"}


def terminated(code, **details):
    return {"Type": "Terminated", "Details": {"exit_code": str(code), "oom_killed": "false", **details}}


def exit_of(events, fields):
    states = {"worker": {"Events": events}}
    return container_exit(
        Allocation({"DesiredStatus": "run", "ClientStatus": "complete", "TaskStates": states} | fields)
    )


@pytest.mark.parametrize(
    ("events", "fields", "status"),
    [
        ([STARTED, terminated(0)], {}, 0),
        ([STARTED, terminated(7), KILLING], {}, 7),
        ([STARTED, terminated(0)], EVICT, 0),
        ([STARTED, terminated(0, oom_killed="true")], {}, ExitStatus.EXCEEDED_PHYSICAL_MEMORY),
        ([STARTED, terminated(0, exit_message="executor: error waiting on process")], {}, ExitStatus.ABORTED),
        ([STARTED, terminated(-1)], {}, ExitStatus.ABORTED),
        ([STARTED, KILLING, terminated(0)], EVICT, ExitStatus.PREEMPTED),
        ([STARTED, KILLING, terminated(137)], DRAIN, ExitStatus.PREEMPTED),
        ([STARTED, KILLING, terminated(0)], {"DesiredStatus": "stop"}, ExitStatus.ABORTED),
        ([STARTED, KILLING, terminated(0)], {}, ExitStatus.ABORTED),
        ([STARTED], LOST, ExitStatus.ABORTED),
        ([], EVICT, ExitStatus.PREEMPTED),
        (None, {}, ExitStatus.ABORTED),
    ],
)
def test_the_cause_of_a_stop_overrides_the_exit_code(events, fields, status):
    assert exit_of(events, fields).status == status


@pytest.mark.parametrize("code", [-1, 0])
@pytest.mark.parametrize(("events", "fields"), [([STARTED], {}), ([STARTED, KILLING], {}), ([STARTED, KILLING], EVICT)])
def test_a_code_that_nomad_lost_is_unknown(events, fields, code):
    lost = terminated(code, exit_message="executor: error waiting on process")
    assert exit_of([*events, lost], fields).raw_code is None
    assert exit_of([*events, terminated(0)], fields).raw_code == 0


def test_only_a_137_of_its_own_may_be_an_oom():
    assert exit_of([STARTED, terminated(137)], {}).out_of_memory is None
    assert exit_of([STARTED, KILLING, terminated(137)], EVICT).out_of_memory is False


def test_a_bad_image_is_the_workers_failure_with_nomads_message():
    exit = exit_of([{"Type": "Driver Failure", "DisplayMessage": "Failed to pull `x`:\n not found"}], {})
    assert (exit.status, exit.diagnostics) == (ExitStatus.INVALID, "Driver Failure: Failed to pull `x`: not found")

import pytest

from autoscaler.managers.yarn.exits import container_exit
from autoscaler.managers.yarn.script import PORT_IN_USE, PORT_IN_USE_CODE
from autoscaler.model.protocol import ContainerExit, ExitStatus

CRASH = """\
[2026-01-02 03:04:05.678]Exception from container-launch.
Exit code: 3

[2026-01-02 03:04:05.679]Container exited with a non-zero exit code 3. Error file: prelaunch.err.
Last 4096 bytes of prelaunch.err :
{setup}Last 4096 bytes of stderr :
{stderr}
"""


@pytest.mark.parametrize("status", [each for each in ExitStatus if each < 0])
def test_each_of_yarns_statuses_is_kept(status):
    exit = container_exit(int(status), "[2026-01-02 03:04:05.678]Why.\n")
    assert exit == ContainerExit(status, status, "Why.", out_of_memory=status in (-103, -104))


def test_an_unknown_status_is_a_failure_that_keeps_its_code():
    assert container_exit(-1, "Why.") == ContainerExit(ExitStatus.INVALID, -1, "Why.", out_of_memory=False)


def test_a_sigkill_may_be_a_cgroups_oom():
    assert container_exit(137, "Killed by external signal").out_of_memory is None


def test_the_process_tree_is_left_out():
    exit = container_exit(-104, "Over the limit. Killing container.\nDump of the process-tree for c :\n|- 1 python")
    assert exit.diagnostics == "Over the limit. Killing container."


@pytest.mark.parametrize(
    "line",
    [f"any wording ({PORT_IN_USE_CODE})", "the port that was picked for it is in use on its node"],
    ids=["this script", "the released script"],
)
def test_only_the_launch_can_say_that_the_port_was_taken(line):
    exit = container_exit(1, CRASH.format(setup=f"{line}\n", stderr=""))
    assert exit == ContainerExit(ExitStatus.ABORTED, 1, PORT_IN_USE)
    assert container_exit(3, CRASH.format(setup="", stderr=line)) == ContainerExit(3, 3)


@pytest.mark.parametrize("code", [0, 3])
@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("Container [pid=7] is running 1847296B beyond the 'PHYSICAL' memory limit.", -104),
        ("Container [pid=7] is running beyond physical memory limits.", -104),
        ("Container [pid=7] is running 1B beyond the 'VIRTUAL' memory limit.", -103),
        ("Container Killed by ResourceManager", -106),
        ("Container Killed to make room for Guaranteed Container.", -108),
    ],
)
def test_a_worker_that_exits_by_itself_when_it_is_killed_was_still_killed(code, message, status):
    exit = container_exit(code, f"[2026-01-02 03:04:05.678]{message}\n")
    assert exit == ContainerExit(status, code, message, out_of_memory=status in (-103, -104))
    assert container_exit(3, CRASH.format(setup="", stderr=message)).status == 3


def test_a_process_tree_that_has_pushed_out_the_reason_is_no_success():
    assert container_exit(0, "x" * 10_000).out_of_memory
    assert container_exit(0, "[2026-01-02 03:04:05.678]Sent signal OUTPUT_THREAD_DUMP").status == 0

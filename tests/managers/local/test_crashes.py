import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import psutil

from tests.managers.local.harness import Manager, python, survivors
from tests.support.waiting import wait_until

# The main process starts a daemon, and then clears its own environment.
HARD_TO_TRACK = python("""
    if not os.fork():
        os.setsid()
        if os.fork():
            os._exit(0)
    else:
        os.wait()
        os.execve('/bin/sh', ['sh', '-c', 'echo $$; exec /bin/sleep 600'], {})
    os.write(1, b'%d\\n' % os.getpid())
    time.sleep(600)
""")

NESTED_POOL = """
import asyncio, sys
from pathlib import Path
from unittest.mock import Mock
from autoscaler.config.manager import LocalSettings
from autoscaler.model.protocol import ContainerRequest, Launch
from autoscaler.managers.local.backend import LocalBackend

async def main():
    backend = LocalBackend(LocalSettings(memory_enforcement=sys.argv[2]), Path(sys.argv[1]))
    backend.open(Mock(container_changed=lambda _, report: print(report.native_id)))
    for number in (1, 2):
        backend.request("inner", ContainerRequest(number, Launch("inner", ("sleep", "600")), number, 1, 32))
    await asyncio.Event().wait()

asyncio.run(main())
"""


def guard_of(manager: Manager) -> psutil.Process:
    guard = manager.guard()
    assert guard is not None
    return guard


def test_the_guard_sweeps_up_even_without_its_folder(start: Callable[..., Manager], tmp_path: Path) -> None:
    manager, neighbour = start(), start(tmp_path / "neighbour")
    workers = manager.printed_processes(manager.request(HARD_TO_TRACK), 2)
    others = neighbour.printed_processes(neighbour.request(HARD_TO_TRACK), 2)
    guard = guard_of(manager)
    shutil.rmtree(manager.run_dir)
    manager.kill()
    wait_until(lambda: not survivors([guard]))
    assert survivors(workers) == [] and not manager.cgroup.exists()
    assert survivors(others) == others


def test_a_successor_sweeps_up_before_it_opens(start: Callable[..., Manager]) -> None:
    first = start()
    workers = first.printed_processes(first.request(HARD_TO_TRACK), 2)
    guard = guard_of(first)
    guard.suspend()
    first.kill()
    assert survivors(workers) == workers
    start()
    assert survivors([*workers, guard]) == [] and not first.cgroup.exists()


def test_a_late_guard_spares_a_successor(start: Callable[..., Manager]) -> None:
    first = start()
    workers = first.printed_processes(first.request(HARD_TO_TRACK), 2)
    guard = guard_of(first)
    guard.suspend()
    first.kill()
    shutil.rmtree(first.run_dir)  # Without the orphan file, the successor does not kill the guard.
    second = start()
    successors = second.printed_processes(second.request(HARD_TO_TRACK), 2)
    guard.resume()
    wait_until(lambda: not survivors([guard]))
    assert survivors(workers + successors) == successors


def test_a_killed_guard_is_replaced(manager: Manager) -> None:
    workers = manager.printed_processes(manager.request(HARD_TO_TRACK), 2)
    first_guard = guard_of(manager)
    first_guard.kill()
    wait_until(lambda: manager.guard() not in (None, first_guard))
    guard = guard_of(manager)
    manager.kill()
    wait_until(lambda: not survivors([*workers, guard]))


def test_close_leaves_nothing(manager: Manager, mode: str) -> None:
    processes = [guard_of(manager), *manager.printed_processes(manager.request(HARD_TO_TRACK), 2)]
    assert manager.cgroup.exists() == (mode == "cgroup")
    manager.close()
    assert manager.process.returncode == 0
    assert survivors(processes) == [] and not manager.cgroup.exists()
    assert not list(manager.run_dir.glob("*.manager"))


def test_a_nested_pool_ends_with_its_own_container_and_no_other(manager: Manager, mode: str, tmp_path: Path) -> None:
    # The inner workers' serials are those of the two outer containers.
    bystander = manager.request(("sleep", "600"))
    enforcement = "cgroup" if mode == "cgroup" else "watch"
    key = manager.request((sys.executable, "-c", NESTED_POOL, str(tmp_path), enforcement), 256)
    inner = manager.printed_processes(key, 2)
    manager.stop(key)
    manager.exit(key)
    assert survivors(inner) == []
    assert psutil.Process(manager.pid(bystander)).status() != psutil.STATUS_ZOMBIE
    wait_until(lambda: not (manager.cgroup / "2").exists())

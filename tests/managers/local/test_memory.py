import os
import resource
import signal
import sys
from pathlib import Path

import psutil
import pytest

from autoscaler.managers.local.process.portable import max_resident
from autoscaler.model.protocol import ContainerExit, ExitStatus
from tests.managers.local.harness import Manager, python
from tests.support.workers import shell


def is_oom(exit: ContainerExit) -> bool:
    return exit.status == ExitStatus.EXCEEDED_PHYSICAL_MEMORY and exit.out_of_memory is True


def test_a_worker_that_briefly_needs_300_mib_fits_only_in_400(manager: Manager) -> None:
    worker = python("data = b'x' * (300 << 20); time.sleep(0.2)")
    for memory_mb in (64, 128, 256):
        exit = manager.run(worker, memory_mb)
        assert is_oom(exit) and f"limit was {memory_mb} MiB" in exit.diagnostics
        assert exit.peak_mb >= memory_mb
    exit = manager.run(worker, 400)
    assert exit.status == 0 and 300 <= exit.peak_mb <= 330


def test_the_limit_covers_the_whole_tree(manager: Manager) -> None:
    worker = python("""
        if not os.fork():
            os.setsid()
            if os.fork():
                os._exit(0)
        else:
            os.fork()
        data = b'x' * (30 << 20)
        time.sleep(600)
    """)
    assert is_oom(manager.run(worker, 80))


@pytest.mark.parametrize("mode", ["cgroup"], indirect=True)
def test_a_child_killed_for_memory_fails_a_parent_that_exits_with_0(manager: Manager) -> None:
    hog = python("b'x' * (200 << 20)")
    assert is_oom(manager.run((*shell('"$@"; exit 0'), "parent", *hog), 32))


def test_pages_shared_by_fork_count_once(manager: Manager) -> None:
    worker = python("""
        data = b'x' * (60 << 20)
        for _ in range(4):
            if not os.fork():
                break
        time.sleep(0.4)
    """)
    exit = manager.run(worker, 128)
    assert exit.status == 0 and 60 <= exit.peak_mb <= 100


def without_main_thread(source: str) -> tuple[str, ...]:
    """Returns a worker that runs `source` in a second thread, once its main thread has ended."""
    return python(f"""
        import ctypes, threading
        def work():
            while b"zombie" not in open("/proc/self/status", "rb").read():
                time.sleep(0.001)
            exec({source!r})
        threading.Thread(target=work).start()
        ctypes.CDLL(None).pthread_exit(0)
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="the worker reads /proc")
@pytest.mark.parametrize(
    "source",
    [
        "data = b'x' * (100 << 20); time.sleep(600)",
        "data = b'x' * (35 << 20); subprocess.run([sys.executable, '-Sc', HOLD_35])",
    ],
    ids=["alone", "with its child"],
)
def test_a_process_whose_main_thread_has_ended_still_counts(manager: Manager, source: str) -> None:
    source = source.replace("HOLD_35", repr("import time; data = b'x' * (35 << 20); time.sleep(600)"))
    assert is_oom(manager.run(without_main_thread(source), 64))


def test_shared_pages_count_once_they_are_written_to(manager: Manager) -> None:
    worker = python("""
        data = bytearray(b'x') * (50 << 20)
        if not os.fork():
            time.sleep(0.15)
            data[::4096] = bytes(len(data) // 4096)
        time.sleep(600)
    """)
    assert is_oom(manager.run(worker, 90))


@pytest.mark.parametrize("mode", ["cgroup", "watch"], indirect=True)
def test_page_cache_is_not_part_of_the_peak(manager: Manager, tmp_path: Path) -> None:
    disks = [part for part in psutil.disk_partitions(all=True) if tmp_path.is_relative_to(part.mountpoint)]
    if max(reversed(disks), key=lambda part: len(part.mountpoint)).fstype == "tmpfs":
        pytest.skip("files here are memory, not cache")
    worker = python("""
        data = b'x' * (20 << 20)
        with open('scratch', 'wb') as file:
            for _ in range(5):
                file.write(data)
        time.sleep(0.3)
        os.remove('scratch')
    """)
    exit = manager.run(worker, 256, cwd=str(tmp_path))
    assert exit.status == 0 and 20 <= exit.peak_mb <= 40


def test_the_peak_of_a_short_spike_is_known_and_is_not_the_managers(manager: Manager, mode: str) -> None:
    # Portable mode counts only a peak above the manager's ru_maxrss, which starts from that of this process.
    spike_mb = 80 + (max_resident(resource.getrusage(resource.RUSAGE_SELF)) >> 20 if mode == "portable" else 0)
    peak_mb = manager.run(python(f"b'x' * ({spike_mb} << 20)"), memory_mb=2 * spike_mb).peak_mb
    assert spike_mb - 10 <= peak_mb <= spike_mb + 20
    assert manager.run(("true",)).peak_mb <= 5


def test_an_outside_sigkill_is_told_from_an_oom_kill(manager: Manager, mode: str) -> None:
    key = manager.request(("sleep", "600"))
    os.kill(manager.pid(key), signal.SIGKILL)
    exit = manager.exit(key)
    assert (exit.status, exit.diagnostics) == (137, "killed by SIGKILL")
    # Without a cgroup, an OOM kill anywhere on the machine makes the answer unknown, so try a few times.
    oom_flags = {exit.out_of_memory, *(manager.run(shell("kill -9 $$")).out_of_memory for _ in range(3))}
    assert oom_flags - {None} == (set() if mode == "portable" else {False})
    exit = manager.run(shell("exit 137"))
    assert (exit.status, exit.out_of_memory) == (137, None)

import resource
from collections.abc import Callable

import pytest

from tests.managers.local.harness import MIB, Manager, python
from tests.support.waiting import wait_until
from tests.support.workers import shell

pytestmark = pytest.mark.parametrize("mode", ["watch"], indirect=True)


def test_all_output_can_be_read_once_the_end_is_reported(manager: Manager) -> None:
    key = manager.request(python("sys.stdout.buffer.write(bytes(range(256)) * 8192); os.write(2, b'bye')"))
    quiet = manager.request(("true",))
    manager.exit(key)
    assert manager.log(key) == bytes(range(256)) * 8192
    assert manager.log(key, stderr=True) == b"bye"
    manager.exit(quiet)
    assert sorted(path.name for path in (manager.run_dir / "logs").iterdir()) == ["w-1.1.err", "w-1.1.out"]


def test_logs_can_be_read_after_a_crash(start: Callable[..., Manager]) -> None:
    first = start()
    key = first.request(shell("echo before; sleep 600"))
    first.lines(key)
    first.kill()
    assert start().log(key) == b"before\n"


def test_a_chatty_worker_neither_delays_others_nor_fills_the_disk(start: Callable[..., Manager]) -> None:
    manager = start(log_limit_mb=1)
    chatty = manager.request(("yes",))
    wait_until(lambda: manager.call("read_log", chatty, False, 0, 1).next_offset > 4 * MIB)
    assert manager.run(("true",)).status == 0
    manager.stop(chatty)
    manager.exit(chatty)
    assert MIB // 2 <= sum(path.stat().st_size for path in (manager.run_dir / "logs").iterdir()) <= MIB


def test_a_disk_that_takes_no_more_drops_output_and_keeps_the_worker(manager: Manager) -> None:
    manager.call("setrlimit", resource.RLIMIT_FSIZE, (1000, 1000))
    key = manager.request(python("print('x' * 1_000_000); sys.exit('e' * 5000 + ' the cause')"))
    exit = manager.exit(key)
    assert exit.status == 1 and exit.stderr_tail.endswith("the cause\n")
    assert manager.log(key) == b"x" * 1000

import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

import psutil
import pytest

from autoscaler.model.protocol import ContainerState, ExitStatus
from tests.managers.local.harness import Manager, python
from tests.support.waiting import wait_until
from tests.support.workers import shell

pytestmark = pytest.mark.parametrize("mode", ["cgroup", "watch"], indirect=True)

# A shell would alter the second environment, so under a cgroup it goes through the trampoline.
ENVIRONMENTS = [
    {"PLAIN": "a 'b' $c\n\\ é", "EMPTY": "", "PWD": "/not/here", "PS1": "it's $ "},
    {"dotted.name": "1", "BASH_FUNC_f%%": "() { :; }", "IFS": "x", "OPTIND": "no", "LC_ALL": "C"},
]


def test_a_container_runs_and_ends(manager: Manager) -> None:
    key = manager.request(shell("echo $$; echo noise >&2"), memory_mb=100)
    exit = manager.exit(key)
    assert (exit.status, exit.raw_code, exit.stderr_tail, exit.out_of_memory) == (0, 0, "", None)
    pid = manager.lines(key)[0]
    assert [(r.state, r.node, r.memory_mb, r.native_id) for r in manager.reports[key]] == [
        (ContainerState.RUNNING, "local", 100, pid),
        (ContainerState.ENDED, "local", 100, pid),
    ]
    assert key in manager.wrote


def test_a_failure_carries_its_code_and_the_end_of_stderr(manager: Manager) -> None:
    exit = manager.run(python("sys.stderr.write('x' * 100_000 + 'the cause'); sys.exit(3)"))
    assert (exit.status, exit.raw_code) == (3, 3)
    assert exit.stderr_tail.endswith("the cause") and len(exit.stderr_tail) == 2048


def test_a_signal_is_named(manager: Manager) -> None:
    exit = manager.run(shell("kill -USR2 $$"))
    assert (exit.status, exit.diagnostics) == (128 + signal.SIGUSR2, "killed by SIGUSR2")


def test_arguments_arrive_unchanged(manager: Manager) -> None:
    arguments = ["", "two words", "$HOME", "*", "'\"", "a\nb", "--", "é"]
    key = manager.request((*python("import json; print(json.dumps(sys.argv[1:]))"), *arguments, "{memory_mb}"))
    assert json.loads(manager.lines(key)[0]) == [*arguments, "128"]


@pytest.mark.parametrize("env", ENVIRONMENTS)
def test_the_environment_arrives_unchanged(manager: Manager, env: dict[str, str], tmp_path: Path) -> None:
    key = manager.request(("env", "-0"), env=env, cwd=str(tmp_path))
    assert manager.exit(key).status == 0
    seen = dict(entry.split("=", 1) for entry in manager.log(key).decode().split("\0")[:-1])
    assert seen.items() >= {**env, "FROM_MANAGER": "yes", "AUTOSCALER_WORKER_ID": "w-1"}.items()
    assert seen["PYTHONUNBUFFERED"] == os.environ.get("PYTHONUNBUFFERED", "1")
    assert "AUTOSCALER_TOKEN" not in seen
    extra = seen.keys() - env.keys() - os.environ.keys() - {"FROM_MANAGER", "PYTHONUNBUFFERED", "SHLVL"}
    assert all(name.lstrip("_").startswith("AUTOSCALER_") and "VARIABLE" not in name for name in extra)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("env", ENVIRONMENTS)
def test_a_worker_inherits_nothing_else(manager: Manager, env: dict[str, str], tmp_path: Path) -> None:
    key = manager.request(("cat", "/proc/self/status", "/proc/self/cgroup"), env=env)
    manager.exit(key)
    lines = manager.lines(key)
    status = dict(line.split(":\t", 1) for line in lines if ":\t" in line)
    assert int(status["SigBlk"], 16) == int(status["SigIgn"], 16) & 0x7FFFFFFF == 0
    assert status["NSpid"] == status["NSpgid"] == status["NSsid"]
    assert any(manager.cgroup.name in line for line in lines) == (manager.info.memory_enforcement != "watch")

    key = manager.request(("ls", "/proc/self/fd"), env=env)
    assert manager.lines(key, 4) == ["0", "1", "2", "3"]  # The last is the folder being listed.
    key = manager.request(("readlink", "/proc/self/fd/0", "/proc/self/cwd"), env=env, cwd=str(tmp_path))
    assert manager.lines(key, 2) == ["/dev/null", str(tmp_path)]


def test_a_program_is_found_from_the_workers_own_folder_and_path(manager: Manager, tmp_path: Path) -> None:
    (tmp_path / "job").write_text("#!/bin/sh\nexit 7\n")
    (tmp_path / "job").chmod(0o755)
    assert manager.run(("./job",), cwd=str(tmp_path)).status == 7
    assert manager.run(("job",), env={"PATH": str(tmp_path)}).status == 7


def test_a_command_that_cannot_start_says_why(manager: Manager, tmp_path: Path) -> None:
    for name, text, permissions in [
        ("plain", "#!/bin/sh\n", 0o644),
        ("crlf", "#!/bin/sh\r\n", 0o755),
        ("garbage", "exit 0\n", 0o755),
    ]:
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(permissions)
    for command, cwd, cause in [
        (("no-such-program",), "", "'no-such-program': not found on the PATH"),
        (("./absent",), tmp_path, "no such file"),
        (("./plain",), tmp_path, "not an executable file"),
        ((str(tmp_path),), "", "not an executable file"),
        (("./crlf",), tmp_path, "interpreter was not found"),
        (("./garbage",), tmp_path, "Exec format error"),
        (("true",), tmp_path / "absent", "working directory"),
        (("true", "a\0b"), "", "null byte"),
        (("true", "x" * 3_000_000), "", "too long"),
        ((), "", "cannot run"),
    ]:
        key = manager.request(command, cwd=str(cwd))
        exit = manager.exit(key)
        assert exit.status == ExitStatus.INVALID and cause in exit.diagnostics, exit
        assert manager.reports[key][-1].node == "local"
    assert manager.run(shell("no-such-program")).status == 127


def test_nothing_accumulates(start: Callable[..., Manager]) -> None:
    manager = start()
    process = psutil.Process(manager.process.pid)
    descriptors = process.num_fds()
    keys = [manager.request(command) for _ in range(30) for command in (shell("echo; echo >&2"), ("absent",))]
    assert [manager.exit(key).status for key in keys] == [0, ExitStatus.INVALID] * 30
    wait_until(lambda: process.num_fds() == descriptors and not list(manager.cgroup.glob("*/")))
    assert process.children() == [manager.guard()]

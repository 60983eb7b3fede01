"""`private_tmp`, `stop_signal` and `stop_target`, which in `map` apply to each input's command."""

import os
import secrets
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import AUTOSCALER, autoscaler
from tests.support.manager import Manager
from tests.support.waiting import PATIENCE, wait_until
from tests.support.workers import python

FIXED_FOLDER = 'mkdir "$TMPDIR/fixed" && echo "$TMPDIR"'
# Its first attempt is killed together with its worker.
KILLED_ONCE = f"{FIXED_FOLDER} && {{ test -e tried || {{ touch tried; kill -9 0; }}; }}"


@pytest.fixture(autouse=True)
def scratch(processes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(folder := tmp_path / "scratch"))
    folder.mkdir()
    return folder


def test_each_attempt_has_its_own_folder_by_default(scratch):
    done = autoscaler("map", "-j1", "--", "sh", "-c", KILLED_ONCE, ":::", "a", "b")
    assert done.returncode == 0 and len(set(done.stdout.split())) == 2
    assert not any(scratch.iterdir())


def test_a_folder_is_usable_whatever_the_last_command_did_to_its_own(scratch):
    script = 'ls -ld "$TMPDIR" | grep -q ^drwx------ && test -z "$(ls -A "$TMPDIR")" && echo "$TMPDIR" && eval "$0"'
    inputs = [":", 'chmod 500 "$TMPDIR"', 'touch "$TMPDIR/.file"', 'rm -r "$(cd -P "$TMPDIR/.." && pwd)"', ":"]
    done = autoscaler("map", "-j1", "--max-failures=1", "--", "sh", "-c", script, ":::", *inputs)
    assert done.returncode == 0 and len(set(done.stdout.split())) == len(inputs)
    assert not any(scratch.iterdir())


def test_the_default_can_be_turned_off(scratch):
    assert autoscaler("map", "--no-private-tmp", "--", "sh", "-c", FIXED_FOLDER, ":::", "a").stdout == f"{scratch}\n"


def test_a_standalone_manager_removes_a_killed_workers_folders_too(scratch, tmp_path):
    with Manager(tmp_path, "local") as manager:
        Path("pool.toml").write_text(f'[manager]\nkind = "grpc"\naddress = "{manager.address}"\n')
        assert autoscaler("map", "-j1", "pool.toml", "--", "sh", "-c", KILLED_ONCE, ":::", "a").returncode == 0
        assert not list(scratch.glob("**/fixed"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/shm")
def test_only_a_killed_attempts_shared_memory_is_taken_from_dev_shm():
    source = """
        import glob, mmap, os, sys, time
        from _posixshmem import shm_open
        prefix, name = sys.argv[1:]
        if name == "leak" and os.path.exists("tried"):
            sys.exit()
        held = []
        for file in (
            os.open(f"{prefix}-rows_of_{name}", os.O_CREAT | os.O_RDWR),
            shm_open(f"{prefix[8:]}-{name}", os.O_CREAT | os.O_EXCL | os.O_RDWR),
        ):
            os.write(file, open(f"{prefix}-input", "rb").read())
            held.append(mmap.mmap(file, 0))
        while not glob.glob(os.environ["TMPDIR"] + "/../.shared-memory/*"):
            time.sleep(0.01)
        if name == "leak":
            open("tried", "x").close()
            os.killpg(0, 9)
    """
    prefix = Path(f"/dev/shm/test-{secrets.token_hex(4)}")
    Path(f"{prefix}-input").write_text("given")
    try:
        done = autoscaler("map", "-j1", "--", *python(source), prefix, ":::", "output", "leak")
    finally:
        left = {path.name.rpartition("-")[2]: path for path in prefix.parent.glob(f"{prefix.name}-*")}
        for path in left.values():
            path.unlink()
    assert done.returncode == 0 and left.keys() == {"input", "output", "rows_of_output", "rows_of_leak"}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/shm")
def test_a_segment_that_was_in_use_when_an_attempt_failed_is_not_removed_later():
    source = """
        import glob, mmap, os, sys, time
        from _posixshmem import shm_open

        def wait_for(pattern):
            while not glob.glob(pattern):
                time.sleep(0.01)

        name, role = sys.argv[1:]
        if role == "maker" and os.path.exists("made"):
            sys.exit(open("retried", "x").close())
        if role == "user":
            wait_for("made")
        os.ftruncate(file := shm_open(name, os.O_CREAT | os.O_RDWR), 1)
        held = mmap.mmap(file, 0)
        if role == "maker":
            wait_for(os.environ["TMPDIR"] + "/../.shared-memory/*")
            open("made", "x").close()
            wait_for("used")
            sys.exit(1)
        open("used", "x").close()
        wait_for("retried")
    """
    segment = Path(f"/dev/shm/test-{secrets.token_hex(4)}")
    try:
        done = autoscaler(
            "map", "-j2", "--cores=0.5", "--", *python(source), f"/{segment.name}", ":::", "maker", "user"
        )
        assert done.returncode == 0 and segment.exists()
    finally:
        segment.unlink(missing_ok=True)


@pytest.mark.parametrize(("target", "signalled"), [("group", "child main"), ("main", "main")])
def test_a_command_is_stopped_with_its_signal_and_target(scratch, target, signalled):
    source = """
        import os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        reader, writer = os.pipe()
        if os.fork():
            signal.sigwait([signal.SIGINT])
            os.close(writer)
            os.wait()
            print("main", file=open("signalled", "a"))
        else:
            os.close(writer)
            open("started", "x").close()
            os.read(reader, 1)
            if signal.sigpending():
                print("child", file=open("signalled", "a"), flush=True)
    """
    flags = ["--stop-signal=INT", f"--stop-target={target}", "--grace=1h"]
    with subprocess.Popen([*AUTOSCALER, "map", *flags, "--", *python(source), ":::", "a"]) as job:
        wait_until(lambda: os.path.exists("started"))
        job.terminate()
        assert job.wait(PATIENCE) == 128 + signal.SIGTERM
    assert Path("signalled").read_text().split() == signalled.split()
    assert not any(scratch.iterdir())

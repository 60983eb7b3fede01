"""The commands' output, when the disk, the reader or the user gets in its way."""

import os
import re
import select
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.cli import AUTOSCALER
from tests.support.service import Service
from tests.support.waiting import PATIENCE, wait_until
from tests.support.workers import python, shell

COUNT, WIDTH = 10_000, 10_000
FLOOD = python(f"for n in range({COUNT}): print(str(n).ljust({WIDTH}))\nopen('written', 'w')")
ENDLESS = "seq 3000000; touch written; exec sleep 600"
JOBS = {
    "run": ["run", "--", *shell(ENDLESS)],
    "map": [
        "map",
        "-j",
        "2",
        "--",
        *shell('if [ "$0" = a ]; then seq 3000000; else exec sleep 600; fi'),
        ":::",
        "a",
        "b",
    ],
}


@pytest.fixture(autouse=True)
def in_a_folder(processes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextmanager
def start(*arguments, wrapper=(), **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    with subprocess.Popen([*wrapper, *AUTOSCALER, *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def numbers(lines):
    return [int(line.split()[1]) for line in lines if line.startswith(b"[worker-0]")]


def on_a_small_disk(setup="true"):
    """Returns a wrapper that gives a command a TMPDIR of 1 MiB, in which `logs` is as `setup` leaves it."""
    flags = ["--mount"] if os.geteuid() == 0 else ["--mount", "--map-current-user", "--keep-caps"]
    script = f'mount -t tmpfs -o size=1m tmpfs "$TMPDIR" && {setup} && exec "$@"'
    wrapper = ["unshare", *flags, "sh", "-c", script, "sh"]
    if not shutil.which("unshare") or subprocess.call([*wrapper, "true"]):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("cannot mount a tmpfs here")
    return wrapper


@contextmanager
def stalled_pipe():
    """Yields the write end of a pipe that nobody reads, and a function that waits until it is full."""
    reader, writer = os.pipe()
    try:
        yield writer, lambda: wait_until(lambda: not select.select([], [writer], [], 0)[1])
    finally:
        os.close(reader)
        os.close(writer)


def test_a_full_disk_makes_the_worker_wait_and_loses_nothing(processes):
    with start("run", "--", *FLOOD, wrapper=on_a_small_disk()) as run:
        wait_until(lambda: any("pipe" in Path(f"/proc/{each.pid}/wchan").read_text() for each in processes.workers()))
        lines = list(run.stdout)
        assert numbers(lines) == list(range(COUNT)) and b"(incomplete" in lines[-1]
        assert (run.wait(PATIENCE), run.stderr.read()) == (0, b"")


def test_a_log_folder_that_becomes_read_only_loses_nothing():
    command = shell('mount -o remount,ro,bind "$TMPDIR/logs" && seq 1000')
    Path("job.toml").write_text(
        f"[manager]\nlog_dir = '{os.environ['TMPDIR']}/logs'\n[profiles.worker]\nworkers = 1\ncommand = {list(command)}"
    )
    wrapper = on_a_small_disk('mkdir "$TMPDIR/logs" && mount --bind "$TMPDIR/logs" "$TMPDIR/logs"')
    with start("run", "job.toml", wrapper=wrapper) as run:
        assert (numbers(run.stdout), run.wait(PATIENCE)) == (list(range(1, 1001)), 0)


def test_emptying_the_temporary_folder_loses_nothing():
    command = shell("echo 1; until [ -e go ]; do sleep 0.02; done; echo 2")
    with start("run", "--", *command) as run:
        next(line for line in run.stdout if line == b"[worker-0] 1\n")
        for each in Path(os.environ["TMPDIR"]).iterdir():
            shutil.rmtree(each, ignore_errors=True)
        Path("go").touch()
        assert (numbers(run.stdout), run.wait(PATIENCE)) == ([2], 0)


def test_a_slow_reader_delays_no_worker_and_fills_no_memory(processes):
    with start("run", "--state-dir", "state", "--", *FLOOD) as run:
        wait_until(lambda: Path("written").exists() and not processes.workers())
        (manager,) = processes.managers()
        assert all(each.memory_info().rss < COUNT * WIDTH for each in (manager, psutil.Process(run.pid)))
        with pytest.raises(psutil.TimeoutExpired):  # With a state folder, a manager that is idle exits after 5 s.
            manager.wait(7)
        assert (numbers(run.stdout), run.wait(PATIENCE)) == (list(range(COUNT)), 0)


def test_a_manager_that_dies_with_output_unsent_fails_the_run(processes):
    with start("run", "--", *FLOOD) as run:
        wait_until(lambda: Path("written").exists() and not processes.workers())
        processes.managers()[0].kill()
        printed, errors = run.communicate(timeout=PATIENCE)
    assert run.returncode == 1 and b"The job failed" in printed and b"output is missing" in errors


def test_a_pipe_that_does_not_block_loses_nothing():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with open(reader, "rb") as output, start("run", "--", *FLOOD, stdout=writer) as run:
        os.close(writer)
        wait_until(Path("written").exists)
        lines = list(output)
        assert (numbers(lines), run.wait(PATIENCE)) == (list(range(COUNT)), 0) and b"incomplete" not in lines[-1]


@pytest.mark.parametrize("arguments", [*JOBS.values(), ["run", "--", "sleep", "600"]], ids=[*JOBS, "quiet"])
def test_a_reader_that_leaves_ends_the_job(processes, arguments):
    with start(*arguments) as job:
        job.stdout.readline()
        if arguments is JOBS["run"]:
            wait_until(Path("written").exists)
        job.stdout.close()
        assert (job.wait(PATIENCE), job.stderr.read(), processes.workers()) == (141, b"", [])


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize(("number", "shares_pipe"), [(signal.SIGTERM, False), (signal.SIGINT, True)])
def test_one_signal_ends_a_job_whose_reader_has_stalled(processes, name, number, shares_pipe):
    with (
        stalled_pipe() as (pipe, wait_until_full),
        start(*JOBS[name], stdout=pipe, stderr=pipe if shares_pipe else subprocess.PIPE) as job,
    ):
        wait_until_full()
        job.send_signal(number)
        assert (job.wait(PATIENCE), processes.workers()) == (128 + number, [])
        assert shares_pipe or job.stderr.read().endswith(b"before all of the output had been written\n")


def read_slowly(job):
    """Reads at most 40 kB a second, until the job has exited."""
    output = b""
    while data := os.read(job.stdout.fileno(), 4096):
        output += data
        with suppress(subprocess.TimeoutExpired):
            job.wait(0.1)
    return output


@pytest.mark.parametrize(("name", "number"), [("run", signal.SIGINT), ("map", signal.SIGTERM)])
def test_a_slow_reader_gets_every_line_after_one_signal(name, number):
    script = 'if [ "$0" = a ]; then seq -f %0999.0f 350; else touch written; exec sleep 600; fi'
    arguments = {
        "run": ["--", *shell("seq -f %0999.0f 350; touch written; exec sleep 600")],
        "map": ["-j", "1", "--", *shell(script), ":::", "a", "b"],
    }
    with start(name, *arguments[name]) as job:
        wait_until(Path("written").exists)
        job.send_signal(number)
        assert [int(each) for each in re.findall(rb"\d{999}", read_slowly(job))] == list(range(1, 351))
        assert job.wait(PATIENCE) == 128 + number and b"before all of the output" not in job.stderr.read()


def test_a_slow_reader_is_told_when_a_second_signal_cuts_its_output_short(processes):
    with start(*JOBS["run"], stderr=subprocess.STDOUT) as job:
        wait_until(Path("written").exists)
        job.send_signal(signal.SIGINT)
        wait_until(lambda: not processes.workers())
        job.terminate()
        assert read_slowly(job).endswith(b"before all of the output had been written\n")


def test_a_second_signal_kills_the_workers_although_the_reader_has_stalled(processes):
    command = shell("trap 'touch stopping' TERM; seq 100000; while :; do sleep 0.02; done")
    with stalled_pipe() as (pipe, wait_until_full), start("run", "--grace", "10m", "--", *command, stdout=pipe) as run:
        wait_until_full()
        run.terminate()
        wait_until(Path("stopping").exists)
        run.send_signal(signal.SIGINT)
        assert (run.wait(PATIENCE), processes.workers()) == (130, [])


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("gap", [0.001, 0.03])
@pytest.mark.parametrize("moment", ["starting", "running"])
def test_many_quick_interrupts_leave_no_traceback_and_no_folder(processes, name, gap, moment):
    folder = Path(os.environ["TMPDIR"])
    with start(name, "--", "sleep", *([":::"] if name == "map" else []), 600, start_new_session=True) as job:
        wait_until(processes.workers if moment == "running" else lambda: list(folder.glob(f"autoscaler-{name}-*")))
        while job.poll() is None:
            os.killpg(job.pid, signal.SIGINT)
            time.sleep(gap)
        assert b"Traceback" not in job.stderr.read()
    assert (job.returncode, processes.workers(), list(folder.glob(f"autoscaler-{name}-*"))) == (130, [], [])


def test_commands_that_follow_a_service_end_with_their_reader_or_a_signal(tmp_path):
    pool = "[profiles.quiet]\ncommand = ['sh', '-c', 'echo hello; exec sleep 600']\nworkers = 1\n"
    pool += f"[profiles.loud]\ncommand = {list(shell(ENDLESS))}\nworkers = 1\n"
    with Service(tmp_path, pool) as service:
        service.client.wait_ready(timeout=PATIENCE)
        where = ["--state-dir", service.state_dir]
        for command in ("logs -f quiet-0", "logs -f loud-0", "events -f", "status --watch"):
            with start(*command.split(), *where) as follower:
                follower.stdout.readline()
                follower.stdout.close()
                assert (follower.wait(PATIENCE), follower.stderr.read()) == (141, b"")
        for number, code in ((signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)):
            with stalled_pipe() as (pipe, wait_until_full), start("logs", "-f", "loud-0", *where, stdout=pipe) as logs:
                wait_until_full()
                logs.send_signal(number)
                assert (logs.wait(PATIENCE), logs.stderr.read()) == (code, b"")

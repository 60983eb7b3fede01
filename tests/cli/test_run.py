import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from autoscaler.cli.main import _parse
from tests.support.cli import AUTOSCALER, autoscaler
from tests.support.waiting import PATIENCE, wait_until
from tests.support.workers import SLEEP, python, shell

pytestmark = pytest.mark.usefixtures("processes")

FIRST_FAILS = shell('[ "$AUTOSCALER_WORKER_INDEX" = 0 ] && { echo broken >&2; exit 3; }; exec "$@"')


def test_each_shard_runs_once_and_its_output_is_prefixed():
    script = 'echo "$AUTOSCALER_WORKER_INDEX of $AUTOSCALER_WORKER_COUNT"; printf unended >&2'
    result = autoscaler("run", "-n", 3, "--", *shell(script))
    assert result.returncode == 0
    for index in range(3):
        assert result.stdout.count(f"[worker-{index}] {index} of 3\n") == 1
        assert f"[worker-{index}] unended\n" in result.stderr


def test_the_summary_says_what_was_replaced_what_was_needed_and_where_the_logs_are():
    hungry = python("held = b'x' * (80 << 20); time.sleep(0.5); print('ok')")
    result = autoscaler("run", "--memory", "64MiB", "--max-memory", "1g", "--", *hungry)
    summary = result.stdout.partition("The job succeeded")[2]
    assert "worker-0 ran out of memory at 64MiB" in summary
    assert 80 <= int(re.search(r"64MiB +128MiB +(\d+)MiB", summary)[1]) < 128
    logs = Path(re.search("Logs: (.*)", summary)[1])
    assert [path.read_text() for path in logs.rglob("*.out")] == ["ok\n"]


def test_a_pool_file_runs_and_json_is_alone_on_stdout(tmp_path):
    (tmp_path / "job.toml").write_text('[profiles.a]\ncommand = "echo hi"\nworkers = 2\n[profiles.b]\nbasis = "a"')
    result = autoscaler("run", tmp_path / "job.toml", "--json")
    report = json.loads(result.stdout)
    assert (report["name"], report["outcome"], report["profiles"]["a"]["done"]) == ("job", "succeeded", 2)
    assert "[a-1] hi" in result.stderr


def test_a_failure_lets_the_others_finish_and_exits_1():
    result = autoscaler("run", "-n", 2, "--max-failures", 1, "--json", "--", *FIRST_FAILS, "sh", "sleep", "0.3")
    profile = json.loads(result.stdout)["profiles"]["worker"]
    assert (result.returncode, profile["done"], profile["failed"]) == (1, 1, 1)
    assert re.search(r"autoscaler: worker-0 .* code 3\n.*stderr:\n +broken", result.stderr)


def test_fail_fast_stops_the_others():
    result = autoscaler("run", "-n", 2, "--max-failures", 1, "--fail-fast", "--", *FIRST_FAILS, "sh", *SLEEP)
    assert result.returncode == 1
    assert "worker-1 was stopped" in result.stdout


def test_a_timeout_stops_the_job():
    result = autoscaler("run", "--timeout", "200ms", "--", *SLEEP)
    assert result.returncode == 1
    assert "timed out after 0.2s: worker has 0 of 1 workers done" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_workers_and_still_gives_a_summary(processes, number):
    with subprocess.Popen([*AUTOSCALER, "run", "-n", "2", "--", *SLEEP], stdout=subprocess.PIPE, text=True) as run:
        next(line for line in run.stdout if "worker-1 started" in line)
        run.send_signal(number)
        assert "The job was interrupted" in run.stdout.read()
    assert run.returncode == 128 + number
    assert not processes.workers()


def test_parallelism_gives_the_shards_turns(tmp_path):
    result = autoscaler("run", "-n", 3, "-j", 1, "--", *shell("mkdir turn && rmdir turn || touch met"), cwd=tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (0, [])
    assert result.stdout.index("worker-0 finished") < result.stdout.index("worker-1 started")


@pytest.mark.parametrize(("number", "starts_of_the_slow_one"), [(signal.SIGINT, 2), (signal.SIGKILL, 1)])
def test_a_state_folder_lets_only_unfinished_shards_run_again(tmp_path, number, starts_of_the_slow_one):
    script = """
        echo $AUTOSCALER_WORKER_INDEX >> starts
        case $AUTOSCALER_WORKER_INDEX in 1) test -e mended;; 2) until [ -e open ]; do sleep 0.02; done;; esac
    """
    starts = tmp_path / "starts"
    starts.touch()

    def start(*flags):
        arguments = ["run", "-n", "3", "--max-failures", "1", "--state-dir", "state", *flags, "--", *shell(script)]
        return subprocess.Popen([*AUTOSCALER, *arguments], cwd=tmp_path, stdout=subprocess.PIPE, text=True)

    with start("-j", "1") as first:
        wait_until(lambda: "2" in starts.read_text())
        first.send_signal(number)
    (tmp_path / "mended").touch()
    with start("-j", "2") as second:
        wait_until(lambda: starts.read_text().count("1") == 2)
        (tmp_path / "open").touch()
        printed = second.stdout.read()
    assert second.returncode == 0
    assert sorted(starts.read_text().split()) == ["0", "1", "1", *["2"] * starts_of_the_slow_one]
    assert "worker-0 started" not in printed


def test_a_state_folder_belongs_to_one_command(tmp_path):
    def refusal(*arguments):
        result = autoscaler(arguments[0], "--state-dir", tmp_path, *arguments[1:])
        assert result.returncode == 2
        return result.stderr

    assert autoscaler("run", "--state-dir", tmp_path, "--", "true").returncode == 0
    assert json.loads((tmp_path / "run.json").read_text()) == {
        "format": 1,
        "profiles": {"worker": {"command": ["true"], "indexed": True, "workers": 1}},
    }
    assert "worker.command has changed" in refusal("run", "--", "false")
    assert "worker.workers has changed" in refusal("run", "-n", 2, "--", "true")
    assert "the state of `autoscaler run`" in refusal("map", "--", "true", ":::", "a")
    (tmp_path / "run.json").unlink()
    assert "the state of a service" in refusal("run", "--", "true")


def test_a_reader_that_goes_away_stops_the_job():
    chatty = shell("while echo more; do sleep 0.01; done")
    with subprocess.Popen([*AUTOSCALER, "run", "--", *chatty], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        run.stdout.readline()
        run.stdout.close()
        assert run.wait(PATIENCE) == 128 + signal.SIGPIPE
        assert run.stderr.read() == b""


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_that_cannot_be_written_fails_the_job_with_one_message():
    with open("/dev/full", "w") as full:
        run = subprocess.run([*AUTOSCALER, "run", "--", *SLEEP], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (run.returncode, run.stderr) == (1, "autoscaler: [Errno 28] No space left on device\n")


def test_a_workers_arguments_arrive_unchanged_and_its_output_stays_text():
    arguments = ["--json", "--", "$HOME", "{x}", "\x1b[2J"]
    result = autoscaler("run", "--", "echo", *arguments)
    assert "[worker-0] --json -- $HOME {x} \\x1b[2J\n" in result.stdout


@pytest.mark.parametrize("flag", ["--me", "--mem", "--memo", "--memor"])
def test_memory_may_be_shortened_as_in_the_first_release(flag):
    assert _parse(["run", flag, "64MiB", "--", "true"]).memory == "64MiB"


def test_a_terminal_gets_a_live_table(terminal, tmp_path):
    gate = tmp_path / "gate"
    command = [*AUTOSCALER, "run", "-n", "2", "--", *shell(f"echo [bold]; until [ -e {gate} ]; do sleep 0.05; done")]
    with subprocess.Popen(
        command, stdout=terminal.descriptor, stderr=terminal.descriptor, env={**os.environ, "TERM": "xterm"}
    ) as run:
        try:
            wait_until(lambda: terminal.shows("2 running") and terminal.shows("[worker-1] [bold]"))
        finally:
            gate.touch()
        wait_until(lambda: terminal.shows("The job succeeded"))
    assert run.returncode == 0


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "either one pool file"),
        (["-n", "2", "echo", "hi"], "a command after --"),
        (["-n", "many", "--", "true"], "--workers: 'many' is not a whole number"),
        (["--memory", "2g", "--max-memory", "1g", "--", "true"], "--memory: 2GiB is above --max-memory"),
        (["-n", "0", "--", "true"], "--workers: '0' is not a whole number from 1"),
        (["--memory", "900t", "--", "true"], "--memory: 900TiB is more than this machine"),
        (["--timeout", "soon", "--", "true"], "--timeout: 'soon' is not a duration"),
        (["absent.toml"], "absent.toml: cannot be read"),
        (
            ["pool.toml", "-j", "2"],
            "--parallelism: cannot be combined with a pool file; set `parallelism` in a profile",
        ),
    ],
)
def test_bad_usage_exits_2(arguments, complaint):
    result = autoscaler("run", *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr

"""`run`, `map` and `Executor` in units that systemd would stop at a worker's OOM kill."""

import json

from tests.integration.linux.guest.places import PROGRAMS, scope, service


def test_the_summary_of_run_says_why_memory_is_watched(trial):
    command = """python -Sc 'import time; data = b"x" * (80 << 20); time.sleep(1)'"""
    trial.start(scope("alice", "MemoryMax=1G"), f"autoscaler run -n 1 --memory 64MiB --max-memory 128MiB -- {command}")
    (line,) = (line for line in trial.output().splitlines() if line.startswith("Memory limits: "))
    assert line.startswith("Memory limits: watch, since ") and "Delegate=yes" in line


def test_map_grows_a_worker_in_place_and_fails_only_the_input_that_is_over_the_cap(trial):
    command = """python -Sc 'import sys; b"x" * (int(sys.argv[1]) << 20)' ::: 600 150"""
    trial.start(scope("alice"), f"autoscaler map -j 1 --memory 128MiB --max-memory 256MiB --json -- {command}")
    summary = json.loads(trial.output(code=1))
    assert [(each["input"], each["cause"]) for each in summary["failures"]] == [("600", "out_of_memory")]
    assert (summary["inputs"]["succeeded"], summary["largest_memory_mb"]) == (1, 256)
    assert summary["memory_enforcement"] == "cgroup v2"
    trial.wait_until_nothing_is_left()


def test_an_executor_retries_a_task_with_more_memory(trial):
    trial.start(service("root"), f"python {PROGRAMS}/executor.py")
    size_mb, cgroup = trial.output().split()
    assert size_mb == "150"
    assert ".scope/autoscaler-" in cgroup and cgroup.endswith("/2"), "it ran in the second container"
    trial.wait_until_nothing_is_left()

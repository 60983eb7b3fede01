"""Real runtimes run out of memory, or only seem to, under `run`, `map` and `Executor`."""

import ctypes
import json
import os
import resource
import subprocess
import sys

import pytest

from autoscaler import Executor, TaskFailed
from tests.support.cli import AUTOSCALER
from tests.support.waiting import PATIENCE

# Every program fails at 256 MiB, and finishes at 512 MiB. The heap is small enough for the kernel to kill none.
PROFILE = {"memory": 256, "max_memory": 4096, "heap_fraction": 0.4, "cores": 1, "max_failures": 1}
OOMS = {
    "jvm": ["main", "thread", "direct"],
    "node": ["main", "thread"],
    "python": ["main", "thread", "numpy"],
    "c++": ["main", "thread"],
    "rust": ["main", "thread"],
    "go": ["main"],
    "r": ["main"],
}
LOOK_ALIKES = {
    "jvm": {"too-long": "exceeds VM limit", "thread-limit": "native thread", "carried-on": "Java heap space"},
    "node": {"too-long": "Invalid array length"},
    "python": {"too-long": "too big", "thread-limit": "can't start new thread", "carried-on": "MemoryError"},
    "c++": {"too-long": "length_error"},
    "rust": {"too-long": "capacity overflow"},
    "go": {"too-long": "len out of range", "thread-limit": "thread exhaustion"},
    "r": {"too-long": "too large", "carried-on": "cannot allocate vector"},
}


@pytest.fixture(params=["run", "map"])
def job(request, processes, tmp_path):
    """Runs a command as one worker or for one input. Returns the exit code, the retries by cause, and all output."""

    def job(command, env_template=None, **keys):
        lines = [f"{key} = {json.dumps(value)}" for key, value in (PROFILE | keys | {"command": command}).items()]
        lines += [f"env_template.{name} = {json.dumps(value)}" for name, value in (env_template or {}).items()]
        (tmp_path / "pool.toml").write_text("\n".join(["[profiles.job]", "workers = 1", *lines]))
        inputs = [":::", "input"] if request.param == "map" else []
        arguments = [*AUTOSCALER, request.param, "--json", "pool.toml", *inputs]
        done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=2 * PATIENCE)
        summary = json.loads(done.stdout)
        retries = summary["retries"] if inputs else summary["profiles"]["job"]["replacements"]
        return done.returncode, retries, done.stdout + done.stderr

    return job


def assert_grows_once(result):
    exit_code, retries, output = result
    assert (exit_code, retries) == (0, {"out_of_memory": 1}), output
    assert "ran out of memory at 256MiB (exit code" in output
    assert "finished\n" in output


@pytest.mark.parametrize(("runtime", "way"), [(runtime, way) for runtime, ways in OOMS.items() for way in ways])
def test_a_runtimes_own_oom_grows_and_finishes(job, command_for, runtime, way):
    assert_grows_once(job([*command_for(runtime), way]))


@pytest.mark.parametrize(("runtime", "way"), [(runtime, way) for runtime, ways in LOOK_ALIKES.items() for way in ways])
def test_what_more_memory_cannot_help_is_a_crash(job, command_for, runtime, way):
    exit_code, retries, output = job([*command_for(runtime), way])
    assert (exit_code, retries) == (1, {}), output
    assert LOOK_ALIKES[runtime][way] in output


@pytest.mark.parametrize("option", ["-XX:+ExitOnOutOfMemoryError", "-XX:+CrashOnOutOfMemoryError"])
def test_a_jvm_that_reports_its_oom_on_stdout_grows(job, command_for, option):
    java, *arguments = command_for("jvm")
    assert_grows_once(job([java, option, "-XX:-CreateCoredumpOnCrash", *arguments, "main"]))


@pytest.mark.parametrize(("runtime", "variable"), [("jvm", "JAVA_TOOL_OPTIONS"), ("node", "NODE_OPTIONS")])
def test_the_heap_can_be_set_in_the_environment(job, command_for, runtime, variable):
    program, heap_option, *arguments = command_for(runtime)
    assert_grows_once(job([program, *arguments, "main"], env_template={variable: heap_option}))


def test_a_jvm_finishes_with_the_default_heap_fraction(job, command_for):
    exit_code, retries, output = job([*command_for("jvm"), "main"], memory=128, heap_fraction=0.8)
    assert (exit_code, list(retries)) == (0, ["out_of_memory"]), output


@pytest.mark.parametrize("runtime", ["jvm", "node"])
def test_a_fixed_heap_stops_climbing_and_gets_advice(job, command_for, runtime):
    program, heap_option, *arguments = command_for(runtime)
    exit_code, retries, output = job([program, heap_option.format(heap_mb=32), *arguments, "main"])
    assert exit_code == 1 and retries.get("out_of_memory", 0) <= 2, output
    assert "{heap_mb}" in output


def test_a_script_that_sets_its_limit_from_the_size_climbs_until_one_large_allocation_fits(job, tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, resource\n"
        "limit = int(os.environ['AUTOSCALER_MEMORY_MB']) << 20\n"
        "resource.setrlimit(resource.RLIMIT_AS, (limit, limit))\n"
        "held, untouched = b'x' * (70 << 20), bytes(1100 << 20)\n"
    )
    exit_code, retries, output = job([sys.executable, "job.py"], memory=128)
    assert (exit_code, retries) == (0, {"out_of_memory": 4}), output


def test_a_heap_that_may_be_fixed_gets_advice_at_the_cap(job):
    exit_code, _, output = job(["sh", "-c", "echo java.lang.OutOfMemoryError >&2; exit 1"], max_memory=512)
    assert exit_code == 1 and "raise max_memory, or if its heap is fixed, set that from {heap_mb}" in output


def reserve_in_library(path, limit_mb=None):
    limit = (limit_mb or int(os.environ["AUTOSCALER_MEMORY_MB"])) << 20
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    ctypes.CDLL(path).reserve()
    return limit >> 20


def test_a_task_that_dies_of_bad_alloc_gets_more_or_fails_alone(processes, command_for):
    library = command_for("library")[-1]
    with Executor(1, **PROFILE) as executor:
        assert executor.submit(reserve_in_library, library).result(PATIENCE) == 512
        with pytest.raises(TaskFailed) as failed:
            executor.submit(reserve_in_library, library, 256).result(PATIENCE)
        assert failed.value.cause == "out_of_memory"
        assert executor.submit(abs, -1).result(PATIENCE) == 1

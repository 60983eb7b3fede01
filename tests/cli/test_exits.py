"""What a job does about each way in which a real process ends."""

import json

import pytest

from autoscaler import Pool, Profile
from tests.support.cli import autoscaler
from tests.support.waiting import PATIENCE
from tests.support.workers import python, shell

pytestmark = pytest.mark.usefixtures("processes")


def run(*arguments):
    result = autoscaler("run", "--json", *arguments)
    return result, json.loads(result.stdout)["profiles"]["worker"]


def test_a_memory_error_grows_the_worker():
    hungry = python("if int(os.environ['AUTOSCALER_MEMORY_MB']) < 200: bytearray(1 << 60)")
    with Pool({"etl": Profile(hungry, workers=1, memory="64MiB", max_failures=1)}) as pool:
        pool.wait_done(timeout=PATIENCE)
        assert pool.status().profiles["etl"].replacements == {"out_of_memory": 2}


def test_a_shard_that_hangs_is_retried_even_if_it_exits_0_when_stopped():
    script = 'trap "exit 0" TERM; [ "$AUTOSCALER_WORKER_INDEX/$AUTOSCALER_ATTEMPT" = 1/1 ] && sleep 600; echo finished'
    result, profile = run("-n", 2, "--attempt-timeout", "1s", "--", *shell(script))
    assert (result.returncode, list(profile["replacements"])) == (0, ["attempt_timeout"])
    assert "[worker-1] finished" in result.stderr


def test_a_fatal_exit_code_gets_one_attempt():
    result, profile = run(
        "--fatal-exit-codes", "63,64", "--fatal-exit-codes", "65", "--", *shell("echo attempt; exit 64")
    )
    assert (result.returncode, profile["failed"], result.stderr.count("] attempt")) == (1, 1, 1)
    assert "code 64, which is one of fatal_exit_codes" in result.stderr


def test_env_template_follows_growth(tmp_path):
    (tmp_path / "job.toml").write_text("""
        [profiles.worker]
        command = ["sh", "-c", 'echo "$HEAP $LITERAL"; [ $HEAP -gt 100 ] || { echo MemoryError >&2; exit 1; }']
        workers = 1
        memory = "100MiB"
        env = { LITERAL = "{heap_mb}" }
        env_template = { HEAP = "{heap_mb}" }
        """)
    result, profile = run(tmp_path / "job.toml")
    assert profile["suggested_memory_mb"] == 200
    assert result.returncode == 0 and "80 {heap_mb}" in result.stderr and "160 {heap_mb}" in result.stderr

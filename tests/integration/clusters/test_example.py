import re
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random

import pytest

from tests.integration.clusters.trial import eventually

EXAMPLE = Path(__file__).parents[3] / "examples/ngram_count.py"


@pytest.fixture
def folder():
    """A folder that is not mounted in any pod or Nomad task, unlike `tmp_path`."""
    with tempfile.TemporaryDirectory(prefix="ngrams-") as path:
        yield Path(path)


def count(folder, *flags):
    output = folder / "counts.tsv"
    command = [sys.executable, EXAMPLE, folder / "in", *flags, "--output", output]
    run = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert (run.returncode, run.stderr) == (0, ""), run.stdout
    return run.stdout, output.read_bytes()


@pytest.mark.timeout(420)  # It may start a cluster, and it runs the job twice.
def test_the_example_gives_the_same_result_as_locally_through_a_memory_kill_and_a_killed_worker(lab, name, folder):
    random = Random(0)
    (folder / "in/large").mkdir(parents=True)
    vocabulary = [f"wörd{number}" for number in range(100)]
    # The large shard must stay over its limit for several rounds of the cluster's memory monitor.
    sizes = {f"large/{number}.txt": 1_000_000 for number in range(2)} | {f"{number}.txt": 2_000 for number in range(30)}
    for file, size in sizes.items():
        (folder / "in" / file).write_text(" ".join(random.choices(vocabulary, k=size)), encoding="utf-8")

    (folder / "pool.toml").write_text(lab.pool_file(name, {}))
    image = [f"--image={image}"] if (image := lab.profile_defaults.get("image")) else []
    printed, counts = count(folder, "--pool-file", folder / "pool.toml", *image)

    same = counts == count(folder)[1]  # Compared outside the assert, since pytest's diff would be huge.
    assert same
    # With no exit code in the message, the cluster itself reported the OOM.
    growth = re.search(r"ran out of memory at (\d+)MiB; replacing it with (\d+)MiB", printed)
    assert growth, printed
    assert int(growth[2]) == 3 * int(growth[1])
    assert "exited with code 137" in printed
    eventually(lambda: lab.leftovers("executor"), [])

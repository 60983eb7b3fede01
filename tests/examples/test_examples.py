import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from random import Random

import pytest

from autoscaler import Pool
from tests.support.cli import autoscaler

EXAMPLES = Path(__file__).parents[2] / "examples"


def ngram_count(*arguments):
    command = [sys.executable, EXAMPLES / "ngram_count.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=150)


def read_counts(path):
    rows = (line.split("\t") for line in path.read_text(encoding="utf-8").splitlines())
    return {tuple(ngram.split(" ")): int(count) for ngram, count in rows}


def test_the_count_is_exact_despite_oom_kills_and_a_killed_worker(tmp_path):
    random, expected = Random(0), Counter()
    vocabulary = [f"wörd{number}" for number in range(100)]
    sizes = {f"large/{number}.txt": 20_000 for number in range(25)} | {f"{number}.txt": 2_000 for number in range(30)}
    (tmp_path / "in/large").mkdir(parents=True)
    for name, size in sizes.items():
        words = random.choices(vocabulary, k=size)
        expected.update(zip(words, words[1:], words[2:], strict=False))
        text = "".join(word + random.choice([" ", ", ", "\n"]) for word in words)
        (tmp_path / "in" / name).write_text(text, encoding="utf-8")

    run = ngram_count(tmp_path / "in", "--output", tmp_path / "counts.tsv")

    assert (run.returncode, run.stderr) == (0, "")
    assert read_counts(tmp_path / "counts.tsv").items() == expected.items()
    assert "ran out of memory at 48MiB; replacing it with 144MiB" in run.stdout
    assert run.stdout.count("killed by SIGKILL") == 1
    assert "equals that of a single process" in run.stdout


def test_files_that_are_not_text_are_skipped(tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    (folder / "text").write_text("to be or not to be")
    (folder / "empty").touch()
    (folder / "binary").write_bytes(b"to be\0")
    (folder / "latin-1").write_bytes(b"to be caf\xe9")
    (folder / "dangling").symlink_to("nowhere")
    os.mkfifo(folder / "pipe")

    run = ngram_count(folder, "-n", "2", "--output", tmp_path / "counts.tsv")

    assert (run.returncode, run.stderr) == (0, "")
    assert "Read 2 files" in run.stdout
    assert "skipped 4" in run.stdout
    assert read_counts(tmp_path / "counts.tsv") == {
        ("to", "be"): 2,
        ("be", "or"): 1,
        ("or", "not"): 1,
        ("not", "to"): 1,
    }


@pytest.mark.parametrize(("name", "message"), [("missing", "is not a folder"), (".", "has no UTF-8 text files")])
def test_a_folder_with_nothing_to_count_is_refused(tmp_path, name, message):
    run = ngram_count(tmp_path / name)
    assert run.returncode == 2
    assert message in run.stderr
    assert "Traceback" not in run.stderr


def test_the_pool_driver_follows_its_directives_and_its_events_make_a_report(tmp_path):
    with (tmp_path / "events.jsonl").open("w") as events:
        subprocess.run([sys.executable, EXAMPLES / "pool_driver.py"], stdout=events, check=True, timeout=150)
    assert autoscaler("report", tmp_path / "events.jsonl", "--output", tmp_path / "run.html").returncode == 0
    printed = (tmp_path / "events.jsonl").read_text()
    assert "extract-3 ran out of memory at 64MiB; replacing it with 128MiB" in printed
    assert "load-1 started with 96MiB" in printed
    assert "preempted or lost (1)" in (tmp_path / "run.html").read_text(encoding="utf-8")


def test_the_pool_file_enlarges_its_last_shard():
    with Pool.from_file(EXAMPLES / "pool.toml") as pool:
        pool.wait_done(timeout=120)
        assert [worker.memory_mb for worker in pool.status().profiles["sieve"].workers] == [64, 64, 64, 128]
        assert [line.text for line in pool.logs("sieve-3")] == ["3,562,115 primes below 60,000,000"]

"""Tests the benchmark harness. `make test-bench` runs the benchmarks themselves, with their peers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.results import BYTES, Result, Series, interleave, markdown_table
from benchmarks.runner import BenchmarkFailed, find, results_of

WITHOUT_RAY = "import sys; sys.modules['ray'] = None"


def run_benchmarks(*arguments, environment=None):
    command = [sys.executable, "-m", "benchmarks", "--quick", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)


@pytest.fixture
def without_ray(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_RAY)
    return {**os.environ, "PYTHONPATH": str(tmp_path)}


def test_a_missing_peer_stops_the_run_before_it_starts(without_ray):
    run = run_benchmarks("exit_cost", "deciding", environment=without_ray)

    assert (run.returncode, run.stdout) == (1, "")
    assert run.stderr.startswith("Ray is not installed") and "--allow-absent" in run.stderr


def test_a_run_prints_each_row_and_writes_each_sample(tmp_path, without_ray):
    path = tmp_path / "report.json"
    run = run_benchmarks("deciding", "--allow-absent", "--json", path, environment=without_ray)

    assert run.returncode == 0, run.stderr
    assert "Ray, which also packs bins: absent" in run.stdout
    report = json.loads(path.read_text())
    assert report["quick"] and not report["failed"] and len(report["results"]) == 2
    for result in report["results"]:
        assert f"| {result['title']} |" in run.stdout
        assert min(result["measured"]["values"]) > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["respwan"], "no benchmark is named 'respwan'"), (["--json", "no/such/folder.json"], "a folder that exists")],
)
def test_bad_usage_is_refused(arguments, message):
    run = run_benchmarks(*arguments)

    assert run.returncode == 2
    assert message in run.stderr


def test_a_benchmark_that_fails_keeps_its_earlier_rows(tmp_path, monkeypatch):
    (tmp_path / "half_done.py").write_text(
        "from benchmarks.results import Result, Series\n"
        "def run(quick):\n"
        "    yield Result('first', Series('pool', [1.0]))\n"
        "    raise RuntimeError\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert find(tmp_path) == ["half_done"]

    results = results_of("half_done", quick=True)
    assert next(results).title == "first"
    with pytest.raises(BenchmarkFailed):
        next(results)


def test_the_sides_take_turns_to_go_first_and_the_warm_up_is_dropped():
    turns = iter(range(6))

    assert interleave(2, turns.__next__, turns.__next__) == [[3, 4], [2, 5]]


def test_the_table_gives_medians_quartiles_ratios_and_verdicts():
    ours, floor, peer = Series("a", [0.01, 0.03, 0.09]), Series("b", [0.01]), Series("c", [3.0])
    results = [
        Result("Time", ours, floor, max_ratio=2, peers=[peer]),
        Result("Size", Series("a", [2048], BYTES), at_most=2048),
    ]

    assert markdown_table(results).splitlines()[2:] == [
        "| Time | a: 30.0 ms (20.0 to 60.0) | 3 | b: 10.0 ms<br>c: 3.00 s | 3.00x<br>0.0100x | ≤ 2x, **missed** |",
        "| Size | a: 2.00 KiB | 1 |  |  | ≤ 2 KiB, met |",
    ]

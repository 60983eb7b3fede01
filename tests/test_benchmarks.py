import json
import subprocess
import sys
from pathlib import Path


def test_a_quick_run_reports_every_comparison(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "--quick", "--json", tmp_path / "report.json"]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=150)

    assert run.returncode == 0, run.stderr
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    assert [result["target"] for result in results] == [3, 1.5, None, 2, None, None]
    for result in results:
        assert f"| {result['title']} |" in run.stdout
        assert min(result["measured"]["seconds"]) > 0
        if result["target"]:
            assert len(result["floor"]["seconds"]) == len(result["measured"]["seconds"])

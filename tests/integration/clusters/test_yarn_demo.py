import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[3] / "examples/yarn_demo.py"


def test_the_demo_runs_the_example_and_leaves_no_daemon(tmp_path, processes):
    (tmp_path / "text").write_text("to be or not to be")

    run = subprocess.run([sys.executable, DEMO, tmp_path], capture_output=True, text=True, timeout=170)

    assert (run.returncode, run.stderr) == (0, ""), run.stdout
    assert "equals that of a single process" in run.stdout
    assert "as SUCCEEDED" in run.stdout
    assert not processes.all()

import json
import os
import subprocess
import sys

import pytest

from autoscaler.managers.nomad.gate import script
from autoscaler.model.protocol import Launch

LAUNCH = Launch("job", ("unused",))

TEXTS = ["", "two  words", "it's", '"', "\\", "a\nb\n", "$(X)", "${X}", "{{X}}", "`x`", "*", "-n", "é☃😀"]
SHOW = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ), os.getcwd()]))"


def run(shell, text, allocation="first"):
    environment = {"NOMAD_ALLOC_ID": allocation, "PATH": os.environ["PATH"]}
    return subprocess.run([shell, "-c", text], env=environment, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_text_arrives_unchanged(shell, tmp_path):
    variables = {f"V{number}": text for number, text in enumerate(TEXTS)} | {"a.b": "'", "UID": "x", "OPTIND": "y"}
    text = script("first", [sys.executable, "-c", SHOW, *TEXTS], variables, str(tmp_path), LAUNCH)
    arguments, environment, folder = json.loads(run(shell, text))
    assert (arguments, folder) == (TEXTS, str(tmp_path.resolve()))
    assert variables.items() <= environment.items()


def test_another_allocation_runs_nothing_and_fails():
    with pytest.raises(subprocess.CalledProcessError) as raised:
        run("sh", script("first", ["echo", "ran"], {}, "", LAUNCH), allocation="second")
    assert raised.value.stdout == ""


def test_a_folder_that_the_node_lacks_is_ignored(tmp_path):
    assert run("sh", script("first", ["echo", "ran"], {}, str(tmp_path / "missing"), LAUNCH)) == "ran\n"

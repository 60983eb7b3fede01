"""Runs the launch command in a real bash, wrapped as a NodeManager wraps it."""

import json
import os
import socket
import subprocess
import sys

import pytest

from autoscaler.managers.yarn import script
from autoscaler.model.protocol import Launch, Shipment

AWKWARD = [
    "",
    "a b",
    "'\"",
    "$HOME `id` $(id)",
    "{{PWD}}",
    "<LOG_DIR><CPS>",
    "a\nb\n",
    "\\x41\\",
    "é雪\x01f",
    "*",
    "-n",
]
REPORT = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ), os.getcwd(), os.getpid()]))"


def run(folder, command, environment=None, port=0, **launch):
    secret = script.secret(Launch("etl", tuple(command), **launch), command, environment or {}, port)
    (folder / "tokens").write_bytes(b"HDTS\0\xff\x8f" + secret + b"\0\xfe")
    line = f'exec /bin/bash -c "{script.COMMAND.replace("<LOG_DIR>", str(folder))}"'
    given = {"HADOOP_TOKEN_FILE_LOCATION": f"{folder}/tokens", "PRELAUNCH_ERR": f"{folder}/prelaunch.err"}
    process = subprocess.Popen(["/bin/bash", "-ec", line], cwd=folder, env={"PATH": os.defpath, **given})
    process.wait()
    return process


def run_reporter(folder, arguments=(), environment=None, program=sys.executable, **launch):
    process = run(folder, [program, "-S", "-c", REPORT, *arguments], environment, **launch)
    assert process.returncode == 0, (folder / "stderr").read_text()
    arguments, environment, cwd, pid = json.loads((folder / "stdout").read_text())
    assert pid == process.pid, "a shell stands between YARN's signals and the worker"
    return arguments, environment, cwd


def test_awkward_text_arrives_unchanged(tmp_path):
    given = {f"V{position}": text for position, text in enumerate(AWKWARD)}
    given |= dict.fromkeys(("a.b", "-i", "with space", "UID", "RANDOM", "IFS", "PATH", "PS1", "SHLVL"), "a $b")
    arguments, environment, _ = run_reporter(tmp_path, AWKWARD, given)
    assert arguments == AWKWARD
    assert given.items() <= environment.items()


def test_a_program_with_an_equals_sign_is_not_mistaken_for_a_variable(tmp_path):
    (tmp_path / "a=b").symlink_to(sys.executable)
    assert run_reporter(tmp_path, ["x"], {"a.b": "1", "PATH": ""}, str(tmp_path / "a=b"))[0] == ["x"]


def test_a_worker_starts_in_its_cwd_only_if_the_node_has_it(tmp_path):
    (tmp_path / "a $b").mkdir()
    assert run_reporter(tmp_path, cwd=str(tmp_path / "a $b"))[2] == str(tmp_path / "a $b")
    assert run_reporter(tmp_path, cwd=str(tmp_path / "missing"))[2] == str(tmp_path)


def test_a_shipped_script_finds_the_modules_shipped_beside_it(tmp_path):
    (tmp_path / "cache").mkdir()
    files = {"-main (1).py": "import helper", "helper.py": "print('found')"}
    for position, text in enumerate(files.values()):
        (tmp_path / "cache" / str(position)).write_text(text)
        (tmp_path / script.link_name(position)).symlink_to(tmp_path / "cache" / str(position))
    shipments = tuple(Shipment("/anywhere", name, archive=False) for name in files)
    run(tmp_path, [sys.executable, "-S", "./-main (1).py"], shipments=shipments)
    assert (tmp_path / "stdout").read_text() == "found\n"


def test_a_missing_program_is_named_without_the_environment(tmp_path):
    assert run(tmp_path, ["no-such-program"], {"TOKEN": "hunter2"}).returncode == 127
    stderr = (tmp_path / "stderr").read_text()
    assert "no-such-program" in stderr
    assert "hunter2" not in stderr


@pytest.mark.skipif(sys.platform != "linux", reason="nodes run Linux")
def test_a_worker_does_not_start_on_a_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert run(tmp_path, ["true"], port=port).returncode == 1
    assert script.PORT_IN_USE_CODE in (tmp_path / "prelaunch.err").read_text()

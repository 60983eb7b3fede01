import signal
import socket
import subprocess
import sys

from autoscaler.tasks.wire import Kind
from autoscaler.tasks.worker.channel import Channel
from tests.support.waiting import PATIENCE, wait_until

WORKER = """
import signal, socket, sys
from autoscaler.tasks.worker.channel import Channel
from autoscaler.tasks.worker.commands import serve_commands
serve_commands(Channel(socket.socket(fileno=int(sys.argv[1]))), b"", signal.SIGTERM)
"""


def test_a_command_that_has_redirected_its_output_ends_with_the_driver(processes, tmp_path):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        command = [sys.executable, "-c", WORKER, str(theirs.fileno())]
        worker = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
        channel = Channel(ours)
        assert channel.receive()[0] == Kind.READY
        script = b'exec > /dev/null 2>&1; sleep 0.1; touch "$0"; sleep 600'
        channel.send(Kind.COMMAND, [b"\0".join([b"sh", b"-c", script, bytes(tmp_path / "started")])])
        wait_until((tmp_path / "started").exists)
        ours.shutdown(socket.SHUT_RDWR)
        assert worker.wait(PATIENCE) == -signal.SIGKILL
    wait_until(lambda: not processes.all())


def test_a_worker_ends_quietly_when_sigterm_comes_as_its_driver_hangs_up():
    source = """
import signal, socket, sys
from autoscaler.tasks.worker.channel import Channel
from autoscaler.tasks.worker.commands import serve_commands

def terminate_during_clean_up(frame, event, argument):
    if event == "call" and sys.exception() and frame.f_code is signal.signal.__code__:
        sys.setprofile(None)
        signal.raise_signal(signal.SIGTERM)

worker, driver = socket.socketpair()
driver.shutdown(socket.SHUT_WR)
sys.setprofile(terminate_during_clean_up)
serve_commands(Channel(worker), b"", signal.SIGTERM)
"""
    worker = subprocess.run([sys.executable, "-c", source], capture_output=True, timeout=PATIENCE)
    assert (worker.returncode, worker.stderr) == (128 + signal.SIGTERM, b"")

"""The supervisors that the pool is compared with: supervisord and Nomad, with their quickest reasonable settings."""

from __future__ import annotations

import importlib
import json
import shlex
import subprocess
import sys
import urllib.request
import xmlrpc.client
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import tenacity

from benchmarks.peers import why_absent
from benchmarks.results import Series, interleave
from benchmarks.supervisors import Supervisor
from benchmarks.workers import TIMEOUT

_SUPERVISORD_CONFIG = """
[supervisord]
nodaemon = true
silent = true
logfile = %(here)s/log
pidfile = %(here)s/pid
childlogdir = %(here)s
[unix_http_server]
file = %(here)s/socket
[rpcinterface:supervisor]
supervisor.rpcinterface_factory = supervisor.rpcinterface:make_main_rpcinterface
[program:w]
command = {command}
process_name = %(process_num)d
numprocs = {workers}
autostart = false
autorestart = true
startsecs = 0
stdout_logfile = NONE
stderr_logfile = NONE
"""
_NANOSECONDS = 10**9


class Supervisord(Supervisor):
    label = "supervisord"

    def prepare(self) -> None:
        config = self.folder / "supervisord.conf"
        command = shlex.join(self.command).replace("%", "%%")
        config.write_text(_SUPERVISORD_CONFIG.format(command=command, workers=self.workers))
        daemon = subprocess.Popen([sys.executable, "-m", "supervisor.supervisord", "-c", config])
        self.cleanup.enter_context(daemon)
        self.cleanup.callback(daemon.terminate)
        _wait_until(lambda: self._connect().getState()["statename"] == "RUNNING")
        self._api = self._connect()

    def start_workers(self) -> None:
        self._api.startProcessGroup("w", False)

    def _connect(self) -> Any:
        transport = importlib.import_module("supervisor.xmlrpc").SupervisorTransport
        socket = transport(serverurl=f"unix://{self.folder}/socket")
        self.cleanup.callback(socket.close)
        return xmlrpc.client.ServerProxy("http://localhost", transport=socket).supervisor


class Nomad(Supervisor):
    """A server and one client, confined as the integration tests confine theirs."""

    label = "Nomad"

    def prepare(self) -> None:
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._server = self._start_agent("server", server={})
        # Wait for a leader first: a client that finds none waits 15 s before it asks again.
        _wait_until(lambda: bool(self._call("status/leader")))
        self._client = self._start_agent("client", client={"servers": [self._server.rpc]})
        _wait_until(lambda: any(node["Status"] == "ready" for node in self._call("nodes")))

    def start_workers(self) -> None:
        task = {
            "Name": "w",
            "Driver": "raw_exec",
            "Config": {"command": self.command[0], "args": self.command[1:]},
            "Resources": {"CPU": 10, "MemoryMB": 32},
            "LogConfig": {"Disabled": True},
        }
        group = {
            "Name": "w",
            "Count": self.workers,
            "Tasks": [task],
            "RestartPolicy": {"Attempts": 100, "Delay": 0, "Interval": 60 * _NANOSECONDS, "Mode": "delay"},
            "Update": {"MaxParallel": 0},  # No deployment to watch.
        }
        self._call("jobs", {"Job": {"ID": "w", "Type": "service", "TaskGroups": [group]}})

    def prepare_kill(self, pid: int) -> Callable[[], None]:
        """Translates the pid first, since the Nomad client runs in its own PID namespace."""
        _wait_until(lambda: all(each["ClientStatus"] == "running" for each in self._call("allocations")))
        descendants = psutil.Process(self._client.process.pid).children(recursive=True)
        (worker,) = (process for process in descendants if _innermost_pid(process) == pid)
        return super().prepare_kill(worker.pid)

    def _start_agent(self, name: str, **role: object) -> Any:
        module = importlib.import_module("tests.integration.nomad_agent")
        agent = module.Agent(self.folder / name, log_level="warn", **role)
        self.cleanup.callback(agent.kill)
        agent.start()
        return agent

    def _call(self, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        with self._opener.open(f"http://{self._server.http}/v1/{path}", data, TIMEOUT) as response:
            return json.load(response)


PEERS = (Supervisord, Nomad)


def sample_peers(rounds: int, sampler: Callable[[type[Supervisor]], Callable[[], float]]) -> list[Series]:
    available = [peer for peer in PEERS if not why_absent(peer.label)]
    samples = dict(zip(available, interleave(rounds, *map(sampler, available)), strict=True))
    return [Series(peer.label, samples.get(peer, [])) for peer in PEERS]


def _innermost_pid(process: psutil.Process) -> int | None:
    try:
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    except OSError:
        return None
    return next(int(line.split()[-1]) for line in lines if line.startswith("NSpid:"))


def _wait_until(condition: Callable[[], bool]) -> None:
    tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(OSError) | tenacity.retry_if_not_result(bool),
        wait=tenacity.wait_fixed(0.05),
        stop=tenacity.stop_after_delay(TIMEOUT),
    )(condition)

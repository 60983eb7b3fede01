"""Gives an address and a token to each worker that sends heartbeats. The core and the store never see either."""

from __future__ import annotations

import logging
import shutil
import socket
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from autoscaler.controller.controller import Controller
from autoscaler.controller.endpoint.report_tokens import ReportTokens
from autoscaler.core.commands import WorkerHeartbeat
from autoscaler.core.state.effects import Effects
from autoscaler.model.errors import AutoscalerError
from autoscaler.model.protocol import ContainerRequest
from autoscaler.rpc.endpoints import socket_address, socket_path

if TYPE_CHECKING:
    from autoscaler.controller.endpoint.report_server import ReportServer

SOCKET_NAME = "reports.sock"
_TASK_SOCKET_NAME = "tasks.sock"

log = logging.getLogger(__name__)


class WorkerEndpoint:
    """Starts the heartbeat server when a worker first needs it.

    The socket is in the state folder if there is one, else in the manager's run folder, else in a temporary folder.
    """

    def __init__(
        self,
        controller: Controller,
        report: Callable[[WorkerHeartbeat, float], Future[bool]],
        state_dir: Path | None,
        run_dir: Path | None,
    ) -> None:
        self._controller = controller
        self._report = report
        self._state_dir = state_dir
        self._folder = state_dir or run_dir
        self._server: ReportServer | None = None
        self._adopted_workers_checked = False
        self._cleanup = ExitStack()
        self._task_variables: dict[str, str] = {}

    @cached_property
    def tokens(self) -> ReportTokens:
        return ReportTokens(self._controller.registration.application_id, self._state_dir)

    def listen_for_tasks(self) -> None:
        """Opens `task_listener`, from which a task dispatcher accepts workers' connections."""
        path = socket_path(self._socket_address(_TASK_SOCKET_NAME))
        assert path
        self.task_listener = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
        self.task_listener.bind(str(path))
        self._cleanup.callback(path.unlink, missing_ok=True)
        self.task_listener.listen(socket.SOMAXCONN)
        self._task_variables = {"AUTOSCALER_TASK_SOCKET": str(path)}
        # The first worker may be asked for as the program exits, when gRPC's server can no longer be imported.
        self._listen()

    def _socket_address(self, name: str) -> str:
        if not self._folder:
            self._folder = Path(tempfile.mkdtemp(prefix="autoscaler-reports-"))
            self._cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
        return socket_address(self._folder, name)

    def add_report_credentials(self, effects: Effects) -> Effects:
        """Returns the effects, with the address and a token in the environment of each request that needs them.

        It reads the ledger, so only the loop's thread may call it.
        """
        if self._controller.started and not self._adopted_workers_checked:
            self._adopted_workers_checked = True
            if any(map(self._sends_heartbeats, self._controller.workforce.ledger.owners)):
                self._listen()
        if not any(map(self._needs_token, effects.requests)) or not (server := self._listen()):
            return effects
        requests = [self._with_token(each, server) if self._needs_token(each) else each for each in effects.requests]
        return replace(effects, requests=requests)

    def close(self) -> None:
        self._cleanup.close()

    def _needs_token(self, request: ContainerRequest) -> bool:
        # A profile that sets its own address keeps it: workers on other machines cannot reach our socket.
        return (
            self._sends_heartbeats(request.id)
            and not request.placeholder
            and "AUTOSCALER_ADDRESS" not in request.launch.env
        )

    def _sends_heartbeats(self, container_id: int) -> bool:
        worker = self._controller.workforce.ledger.owners.get(container_id)
        if worker is None:
            return False
        container = worker.holding(container_id)
        return container.health_source == "report" or container.listens or bool(worker.profile.spec.tasks_per_worker)

    def _listen(self) -> ReportServer | None:
        if not self._server:
            # Imported late, since most pools never need the server.
            from autoscaler.controller.endpoint.report_server import ReportServer

            try:
                self._server = ReportServer(self._socket_address(SOCKET_NAME), self.tokens, self._report)
                self._cleanup.callback(self._server.close)
            except (AutoscalerError, OSError) as error:
                log.error("Workers cannot report on themselves: %s", error)
        return self._server

    def _with_token(self, request: ContainerRequest, server: ReportServer) -> ContainerRequest:
        token = self.tokens.issue(request.worker, request.attempt)
        env = {**request.launch.env, "AUTOSCALER_ADDRESS": server.address, "AUTOSCALER_TOKEN": token}
        return replace(request, launch=replace(request.launch, env=env | self._task_variables))

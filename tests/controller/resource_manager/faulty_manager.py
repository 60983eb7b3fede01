"""The production gRPC server on a Unix socket, with fake containers and with faults that tests switch on."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import grpc

from autoscaler.managers.backend import Backend, ContainerKey, LogPiece, Observer
from autoscaler.managers.server.servicer import ResourceManagerServicer
from autoscaler.model.endpoint import Endpoint
from autoscaler.model.protocol import (
    ContainerExit,
    ContainerRequest,
    ContainerState,
    ContainerStatus,
    ExitStatus,
    ManagerInfo,
    Node,
)
from autoscaler.rpc.endpoints import socket_address
from autoscaler.rpc.server import Context, create_server
from autoscaler.v1 import resource_manager_pb2 as pb
from autoscaler.v1.resource_manager_pb2_grpc import add_ResourceManagerServiceServicer_to_server
from tests.support.waiting import PATIENCE


class PaperBackend(Backend):
    def __init__(self) -> None:
        self.started: list[tuple[str, int]] = []
        self.live: dict[ContainerKey, ContainerRequest] = {}
        self.native_id = "paper"

    def open(self, observer: Observer) -> ManagerInfo:
        self._observer = observer
        observer.node_changed(Node("node"))
        return ManagerInfo("paper")

    def request(self, application_id: str, request: ContainerRequest) -> None:
        self.started.append((request.worker, request.attempt))
        self.live[ContainerKey(application_id, request.id)] = request
        report = ContainerStatus(request.id, ContainerState.RUNNING, "node", request.memory_mb, "", self.native_id)
        self._observer.container_changed(application_id, report)

    def stop(self, key: ContainerKey, status: ExitStatus, grace: float) -> None:
        del self.live[key]
        report = ContainerStatus(key.container_id, ContainerState.ENDED, "node", exit=ContainerExit(status))
        self._observer.container_changed(key.application_id, report)

    def avoid(self, application_id: str, nodes: frozenset[str]) -> None:
        pass

    def read_log(self, key: ContainerKey, stderr: bool, offset: int, limit: int) -> LogPiece:
        return LogPiece(b"", offset)

    def close(self) -> None:
        pass


class FaultyServicer(ResourceManagerServicer):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.cursors: list[int] = []
        """The cursor at which each watch asked to begin."""
        self.next_update: str | None = None
        """Either "stall" or "break": what becomes of the stream in place of its next message."""
        self.asks: list[list[int]] = []
        """The requested ids of each Allocate call that had requests."""
        self.reply_faults: list[grpc.StatusCode] = []
        """Errors to send in place of the replies to Allocate calls that have requests, after applying the calls."""
        self.deaf = False

    async def Allocate(self, request: pb.AllocateRequest, context: Context) -> pb.AllocateResponse:
        if self.deaf:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "injected")
        reply = await super().Allocate(request, context)
        if request.requests:
            self.asks.append([each.id for each in request.requests])
            if self.reply_faults:
                await context.abort(self.reply_faults.pop(0), "injected")
        return reply

    async def Watch(self, request: pb.WatchRequest, context: Context) -> AsyncIterator[pb.WatchResponse]:
        self.cursors.append(request.cursor)
        async for part in super().Watch(request, context):
            fault, self.next_update = self.next_update, None
            if fault == "stall":
                await asyncio.Event().wait()
            elif fault == "break":
                await context.abort(grpc.StatusCode.UNAVAILABLE, "injected")
            yield part


class FaultyManager:
    def __init__(self, folder: Path) -> None:
        self.backend = PaperBackend()
        self.endpoint = Endpoint(socket_address(folder, "manager.sock"))
        self.table = {"kind": "grpc", "address": self.endpoint.address}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._run(self._start())

    def call(self, action: Callable[[], object]) -> None:
        """Runs the action on the server's thread, so that no call is served meanwhile."""

        async def act() -> None:
            action()

        self._run(act())

    def preempt_unreported(self, fault: str) -> None:
        """Preempts the oldest container, and makes the watch stall or break instead of reporting it."""

        def act() -> None:
            self.servicer.next_update = fault
            self.backend.stop(next(iter(self.backend.live)), ExitStatus.PREEMPTED, 0)

        self.call(act)

    def close(self) -> None:
        self._run(self._server.stop(1))
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self) -> None:
        self._server, _ = create_server(self.endpoint)
        self.servicer = FaultyServicer(self.backend)
        add_ResourceManagerServiceServicer_to_server(self.servicer, self._server)
        await self._server.start()

    def _run(self, coroutine: Any) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(PATIENCE)

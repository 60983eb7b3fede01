"""Keeps the list of nodes current, by polling the ResourceManager."""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress

from autoscaler.managers.cluster.nodes import Nodes
from autoscaler.managers.yarn.hadoop.jvm import HadoopError, call
from autoscaler.managers.yarn.hadoop.resource_manager import ResourceManager
from autoscaler.model.protocol import Node

REJOIN_TIMEOUT = 60.0
"""Seconds to keep an unlisted node. A restarted ResourceManager lists a node only after its next heartbeat."""
_POLL_INTERVAL = 10.0

log = logging.getLogger(__name__)


class NodeWatch:
    def __init__(self, manager: ResourceManager, nodes: Nodes) -> None:
        self.nodes = nodes
        self.listed: set[str] = set()
        """The IDs of all nodes in the latest listing, in any state."""
        self._manager = manager
        self._unlisted_since: dict[str, float] = {}
        self._due = asyncio.Event()
        self._lock = asyncio.Lock()

    def refresh_soon(self) -> None:
        self._due.set()

    async def refresh(self) -> None:
        async with self._lock:
            self.update(await call(self._manager.nodes), time.monotonic())

    def update(self, listing: list[Node], now: float) -> None:
        """Applies a listing. A node listed as gone is dropped at once, and an unlisted one after `REJOIN_TIMEOUT`."""
        self.listed = {node.id for node in listing}
        unlisted = self.nodes.known.keys() - self.listed
        self._unlisted_since = {node_id: self._unlisted_since.get(node_id, now) for node_id in unlisted}
        awaited = [self.nodes.known[each] for each in unlisted if now - self._unlisted_since[each] < REJOIN_TIMEOUT]
        self.nodes.put_all([*awaited, *(node for node in listing if not node.gone)])

    async def run(self) -> None:
        """Polls until cancelled, whatever fails."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_INTERVAL):
                    await self._due.wait()
            self._due.clear()
            try:
                await self.refresh()
            except HadoopError as error:
                log.debug("Cannot list the nodes: %s", error)
            except Exception:
                log.exception("Cannot update the list of nodes")

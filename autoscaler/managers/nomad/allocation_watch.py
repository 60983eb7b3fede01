"""Watches the live allocations of all this manager's applications with one blocking query.

Nomad may list ended allocations for hours, so the query filters them out. The tracker fetches an allocation by its ID
once it leaves the listing.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from autoscaler._util.tasks import spawn
from autoscaler.managers.nomad import names
from autoscaler.managers.nomad.allocations import ENDED, Allocation
from autoscaler.managers.nomad.api import Api, Json

Listener = Callable[[dict[int, list[Allocation]]], None]
"""Receives an application's live allocations by `ContainerHandle.id`, oldest first."""


class AllocationWatch:
    """Passes each listing to one listener for each application."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._listeners: dict[str, Listener] = {}
        self._task: asyncio.Task[None] | None = None

    def add(self, application_id: str, listener: Listener) -> None:
        self._listeners[application_id] = listener
        self._restart()

    def remove(self, application_id: str) -> None:
        del self._listeners[application_id]
        self._restart()

    def _restart(self) -> None:
        """Replaces the query, because its filter names the applications."""
        if self._task:
            self._task.cancel()
        if self._listeners:
            ours = f'JobID matches "^({"|".join(map(names.job_prefix, self._listeners))})"'
            live = [f'ClientStatus != "{status}"' for status in ENDED]
            query = {"resources": "true", "filter": " and ".join([*live, ours])}
            self._task = spawn(self._api.watch("allocations", query, self._on_listing), "Nomad allocation watch")

    async def _on_listing(self, listing: list[Json]) -> None:
        found: dict[str, dict[int, list[Allocation]]] = {application_id: {} for application_id in self._listeners}
        for fields in sorted(listing, key=lambda each: each["CreateIndex"]):
            if (owner := names.owner(fields["JobID"])) and owner[0] in found:
                found[owner[0]].setdefault(owner[1], []).append(Allocation(fields))
        for application_id, allocations in found.items():
            self._listeners[application_id](allocations)

"""Lists and watches Kubernetes objects, resuming after broken connections and restarts of the API server."""

from __future__ import annotations

import asyncio
import json
import logging
import random
from collections.abc import Callable
from http import HTTPStatus

from autoscaler._util.backoff import Backoff
from autoscaler.managers.cluster.driver import ClusterBusy, RetryLater
from autoscaler.managers.cluster.throttle import LONGEST_ASKED_PAUSE
from autoscaler.managers.kubernetes.api import REQUEST_TIMEOUT, Api, ApiError, Json

WATCH_SECONDS = 45
"""The server is asked to end each watch after this long, so a watch that lasts longer has a dead connection."""
_FIRST_PAUSE = 0.2
_LONGEST_PAUSE = 5.0

log = logging.getLogger(__name__)


class Watch:
    """Follows the objects at one path that match a label selector.

    `changed` is called for each event, with the object and whether it was deleted. `listing` is called just before each
    full list is requested, and returns the function that receives the list.
    """

    def __init__(
        self,
        api: Api,
        path: str,
        selector: str,
        changed: Callable[[Json, bool], None],
        listing: Callable[[], Callable[[list[Json]], None]],
    ) -> None:
        self._api = api
        self._path = path
        self._selector = selector
        self._changed = changed
        self._listing = listing
        self._version = ""
        self._backoff = Backoff(2 * _FIRST_PAUSE, _LONGEST_PAUSE)

    async def relist(self) -> None:
        """Lists all the objects, and makes the watch continue from that list."""
        listed = self._listing()
        items, version = await self._api.list(self._path, self._selector)
        listed(items)
        self._version = version

    async def run(self) -> None:
        """Watches until cancelled, retrying with backoff after any error."""
        while True:
            retry_after, pause = 0.0, _FIRST_PAUSE
            try:
                if not self._version:
                    await self.relist()
                await self._follow()
                self._backoff.reset()
            except (ClusterBusy, RetryLater) as error:
                if isinstance(error, ClusterBusy):
                    retry_after = min(error.retry_after, LONGEST_ASKED_PAUSE)
                if isinstance(error, ApiError):
                    self._version = ""
                if not self._backoff.attempts and getattr(error, "code", 0) != HTTPStatus.GONE:
                    log.warning("The watch of %s broke, and will be resumed: %s", self._path, error)
                pause = self._backoff.next_delay()
            except Exception:
                log.exception("The watch of %s failed, and will begin anew", self._path)
                self._version, pause = "", _LONGEST_PAUSE
            await asyncio.sleep(max(retry_after, pause * random.uniform(0.5, 1.0)))

    async def _follow(self) -> None:
        query: dict[str, object] = {
            "watch": "true",
            "labelSelector": self._selector,
            "resourceVersion": self._version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": WATCH_SECONDS,
        }
        async with self._api.open("GET", self._path, None, query, WATCH_SECONDS + REQUEST_TIMEOUT) as response:
            async for line in response.content:
                event = json.loads(line)
                kind, item = event["type"], event["object"]
                if kind == "ERROR":
                    raise ApiError(item.get("code", 0), item.get("reason", ""), item.get("message", ""))
                if kind != "BOOKMARK":
                    self._changed(item, kind == "DELETED")
                self._version = item["metadata"]["resourceVersion"]
                self._backoff.reset()

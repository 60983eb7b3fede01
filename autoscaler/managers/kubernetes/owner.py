"""Inside a cluster, finds the object that a pool's pods should not outlast."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from urllib.parse import quote

from autoscaler.managers.kubernetes.api import Absent, Api, Json


async def own_pod(api: Api) -> Json | None:
    with suppress(Absent):
        return await api.call("GET", api.path("pods", quote(os.environ.get("POD_NAME") or socket.gethostname(), "")))
    return None


def owner_reference(pod: Json | None, *, durable: bool) -> Json | None:
    """A durable pool's pod is no owner, since its rescheduling would delete every worker."""
    if pod is None:
        return None
    metadata = pod["metadata"]
    if not durable:
        return {"apiVersion": "v1", "kind": "Pod", "name": metadata["name"], "uid": metadata["uid"]}
    for owner in metadata.get("ownerReferences", ()):
        if owner["kind"] == "StatefulSet":
            return {key: owner[key] for key in ("apiVersion", "kind", "name", "uid")}
    return None

"""Delivers a profile's files and archives to its pods through a ConfigMap."""

from __future__ import annotations

import asyncio
import base64
import json
import os
import shlex
import stat
from collections.abc import Sequence
from contextlib import suppress

from autoscaler.config.local_resources import is_url
from autoscaler.managers.cluster.driver import CannotLaunch
from autoscaler.managers.kubernetes.api import AlreadyExists, Api, Json
from autoscaler.managers.kubernetes.manifest import literal
from autoscaler.managers.kubernetes.names import Ownership, digest
from autoscaler.model.errors import quoted
from autoscaler.model.protocol import Shipment

MAX_BYTES = 1024 * 1024
_FOLDER = "/.autoscaler/work"
_SHIPPED = "/.autoscaler/shipped"


class Shipper:
    """Creates one application's ConfigMaps, and mounts them in its pods."""

    def __init__(self, api: Api, ownership: Ownership, prefix: str) -> None:
        self._api = api
        self._ownership = ownership
        self._prefix = prefix
        self._stored: set[str] = set()
        self._storing = asyncio.Lock()

    async def add_to(self, pod: Json, shipments: Sequence[Shipment]) -> None:
        """Stores the shipments in a ConfigMap, and adds to the pod what mounts and unpacks them.

        The ConfigMap is named by a hash of its content, so changed files reach new workers and not running ones.
        """
        data, modes = await asyncio.to_thread(_read, shipments)
        name = f"{self._prefix}-{digest(json.dumps(data), 16)}"
        async with self._storing:
            if name not in self._stored:
                body = {"metadata": self._ownership.metadata(name), "immutable": True, "binaryData": data}
                with suppress(AlreadyExists):
                    await self._api.call("POST", self._api.path("configmaps"), body)
                self._stored.add(name)
        _mount(pod["spec"], name, shipments, modes)


def _read(shipments: Sequence[Shipment]) -> tuple[dict[str, str], list[int]]:
    """Returns the ConfigMap's `binaryData`, keyed by each shipment's position, and each file's mode."""
    data, modes, bytes_left = {}, [], MAX_BYTES
    for number, shipment in enumerate(shipments):
        source = quoted(shipment.source, 200)
        if is_url(shipment.source):
            raise CannotLaunch(f"cannot ship {source}: Kubernetes fetches no URLs; put it in the image or a volume")
        try:
            mode = os.stat(shipment.source).st_mode
            if not stat.S_ISREG(mode):
                raise CannotLaunch(f"cannot ship {source}: it is not a regular file")
            with open(shipment.source, "rb") as file:
                content = file.read(bytes_left + 1)
        except OSError as error:
            raise CannotLaunch(f"cannot ship {source}: {error.strerror}") from None
        bytes_left -= len(content)
        if bytes_left < 0:
            raise CannotLaunch(
                f"cannot ship {source}: on Kubernetes, a profile's files and archives may have 1 MiB in all; "
                "put larger ones in the image or a volume"
            )
        data[str(number)] = base64.b64encode(content).decode()
        modes.append(0o555 if mode & stat.S_IXUSR else 0o444)
    return data, modes


def _mount(spec: Json, config_map: str, shipments: Sequence[Shipment], modes: Sequence[int]) -> None:
    items = [{"key": str(number), "path": str(number), "mode": mode} for number, mode in enumerate(modes)]
    spec.setdefault("volumes", []).extend(
        [
            {"name": "autoscaler-work", "emptyDir": {}},
            {"name": "autoscaler-shipped", "configMap": {"name": config_map, "items": items}},
        ]
    )
    worker, folder = spec["containers"][0], {"name": "autoscaler-work", "mountPath": _FOLDER}
    worker["workingDir"] = _FOLDER
    mounts = worker.setdefault("volumeMounts", [])
    mounts.append(folder)
    if steps := [_unpack(str(number), each) for number, each in enumerate(shipments) if each.archive]:
        shared = ("image", "imagePullPolicy", "securityContext", "resources", "workingDir", "terminationMessagePolicy")
        spec.setdefault("initContainers", []).append(
            {
                **{key: worker[key] for key in shared if key in worker},
                "name": "unpack",
                "command": ["/bin/sh", "-ec", literal("\n".join(steps))],
                "volumeMounts": [*mounts, {"name": "autoscaler-shipped", "mountPath": _SHIPPED}],
            }
        )
    mounts.extend(
        {"name": "autoscaler-shipped", "subPath": str(number), "mountPath": f"{_FOLDER}/{each.name}"}
        for number, each in enumerate(shipments)
        if not each.archive
    )


def _unpack(key: str, archive: Shipment) -> str:
    """Returns the shell command that unpacks an archive into the working folder."""
    folder, source = shlex.quote(f"./{archive.name}"), archive.source.lower()
    if source.endswith(".zip"):
        return f"mkdir -p {folder}; unzip -qo {_SHIPPED}/{key} -d {folder}"
    return f"mkdir -p {folder}; tar -xo{'' if source.endswith('.tar') else 'z'}f {_SHIPPED}/{key} -C {folder}"

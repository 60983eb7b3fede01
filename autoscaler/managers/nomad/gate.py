"""Every task waits for a variable that holds its script, and that script admits one allocation only.

So a placeholder holds its room until it is given a worker, Nomad's own replacements never run one, and the worker's
command and environment are neither interpolated nor shown in the job.
"""

from __future__ import annotations

import os
from http import HTTPStatus

from autoscaler.managers.cluster.driver import CannotLaunch
from autoscaler.managers.launch import command_line, environment
from autoscaler.managers.nomad.allocations import Allocation
from autoscaler.managers.nomad.api import Api, Json, Refusal
from autoscaler.managers.nomad.names import GATES
from autoscaler.managers.nomad.script import script
from autoscaler.model.protocol import ContainerRequest

SCRIPT = "${NOMAD_SECRETS_DIR}/start"
_MOST_BYTES = 64 * 1024


def template(job_id: str) -> Json:
    return {
        "EmbeddedTmpl": f'{{{{ with nomadVar "{GATES}{job_id}" }}}}{{{{ .script }}}}{{{{ end }}}}',
        "DestPath": "secrets/start",
        "ChangeMode": "noop",
        # A template that goes on watching kills its task once the servers have been away for some minutes.
        "Once": True,
    }


async def open_gate(api: Api, allocation: Allocation, request: ContainerRequest) -> str:
    """Returns the allocation that it admits, which is another if the gate was opened before."""
    variables = environment(request, allocation.memory_mb, allocation.node, allocation.port)
    # The manager's own folder means nothing in an image, which has a working folder of its own.
    folder = request.launch.cwd or ("" if request.launch.image else os.getcwd())
    text = script(allocation.id, command_line(request, allocation.memory_mb), variables, folder)
    items = {"allocation": allocation.id, "script": text}
    if sum(len((key + value).encode()) for key, value in items.items()) > _MOST_BYTES:
        raise CannotLaunch("its command and env come to more than the 64 KiB that a Nomad variable holds")
    path = f"var/{GATES}{allocation.job_id}"
    try:
        await api.put(path, {"Items": items}, cas="0")
    except Refusal as refusal:
        if refusal.status != HTTPStatus.CONFLICT:
            raise
        return str((await api.get(path))["Items"]["allocation"])
    return allocation.id

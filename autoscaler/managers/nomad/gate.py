"""Every task waits for a variable that holds its script, and that script admits one allocation only.

So a placeholder holds its room until it is given a worker, Nomad's own replacements never run one, and the worker's
command and environment are neither interpolated nor shown in the job.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from shlex import quote

from autoscaler.managers.cluster.driver import CannotLaunch
from autoscaler.managers.cluster.shell import exports
from autoscaler.managers.launch import command_line, environment
from autoscaler.managers.nomad.allocations import Allocation
from autoscaler.managers.nomad.api import Api, Json, Refusal
from autoscaler.managers.nomad.names import GATES
from autoscaler.model.protocol import ContainerRequest

SCRIPT = "${NOMAD_SECRETS_DIR}/start"
_MAX_VARIABLE_BYTES = 64 * 1024

# The kernel drops a signal for process 1 of a namespace unless that handles it, so there the shell stays as an init.
# Only there can `kill -1` be used: it reaches the rest of the namespace, which is the task.
_RUN = """\
[ $$ = 1 ] || exec "$@"
trap 'interrupted=yes; kill -s TERM -- -1 2>/dev/null' TERM
(trap - INT QUIT; exec "$@") &
while :; do
  interrupted=
  wait $! 2>/dev/null
  code=$?
  [ "$interrupted" ] || exit $code
done
"""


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
    if sum(len((key + value).encode()) for key, value in items.items()) > _MAX_VARIABLE_BYTES:
        raise CannotLaunch("its command and env come to more than the 64 KiB that a Nomad variable holds")
    path = f"var/{GATES}{allocation.job_id}"
    try:
        await api.put(path, {"Items": items}, cas="0")
    except Refusal as refusal:
        if refusal.status != HTTPStatus.CONFLICT:
            raise
        return str((await api.get(path))["Items"]["allocation"])
    return allocation.id


def script(allocation_id: str, command: Sequence[str], environment: Mapping[str, str], folder: str) -> str:
    """In any other allocation, as one that Nomad makes to replace this one, it runs nothing, and fails."""
    lines = [f'[ "$NOMAD_ALLOC_ID" = {quote(allocation_id)} ] || exit 1']
    if folder:
        lines.append(f"cd {quote(os.path.join('.', folder))} 2>/dev/null")
    exported, through_env = exports(environment, quote)
    # `env` would take a program with "=" in its name for a variable, and `exec` one with a dash for an option.
    if through_env or command[0].startswith("-"):
        wrapper = ["nice", "-n0", "--"] if re.search("^-|=", command[0]) else []
        command = ["/usr/bin/env", "--", *through_env, *wrapper, *command]
    return "\n".join([*lines, *exported, f"set -- {' '.join(map(quote, command))}", _RUN])

"""The start gate: a placeholder's container runs a shell that waits until its worker's command arrives.

The command is written to an annotation of the pod. The kubelet at once copies that to a file, which the shell runs.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence

from autoscaler.managers.kubernetes.api import Json

ANNOTATION = "autoscaler/start"
_FOLDER = "/.autoscaler/gate"
_NAME = "autoscaler-gate"

# Some images' `sleep` takes only whole seconds.
COMMAND = (
    "/bin/sh",
    "-c",
    f"until [ -s {_FOLDER}/start ]; do sleep 0.1 2>/dev/null || sleep 1 || exit; done; . {_FOLDER}/start",
)
MOUNT = {"name": _NAME, "mountPath": _FOLDER, "readOnly": True}
VOLUME = {
    "name": _NAME,
    "downwardAPI": {"items": [{"path": "start", "fieldRef": {"fieldPath": f"metadata.annotations['{ANNOTATION}']"}}]},
}


def is_closed(pod: Json) -> bool:
    """Whether the pod is a placeholder that has not been given a command yet."""
    gated = any(volume["name"] == _NAME for volume in pod["spec"].get("volumes", ()))
    return gated and not pod["metadata"].get("annotations", {}).get(ANNOTATION)


def script(command: Sequence[str], environment: Mapping[str, str]) -> str:
    """Returns the script that sets the environment and replaces the gate's shell with the worker's command."""
    exported, others = [], []
    for name, value in environment.items():
        if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            exported.append(f"export {name}={shlex.quote(value)}\n")
        else:
            others.append(f"{name}={value}")
    if others:
        # Only `env` can set these names. It would read a program with = in its name as a variable, so `nice` runs that.
        command = ["env", "--", *others, *(("nice", "-n", "0") if "=" in command[0] else ()), *command]
    return f"{''.join(exported)}exec {shlex.join(command)}\n"

"""Builds the bash command that starts a worker.

YARN pastes a container's command and environment into a script unquoted, expands `{{NAME}}` and `<LOG_DIR>` in them,
and copies that script to the logs. So the command is a constant, and the worker's launch line is sent as a secret in
the container's credentials, which YARN writes unchanged to a private file.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from autoscaler._util import temporary
from autoscaler.managers.cluster.shell import exports
from autoscaler.model.protocol import Launch

PORT_IN_USE = "the port that was picked for it is in use on its node"
PORT_IN_USE_CODE = "autoscaler:EADDRINUSE"
"""Written to `prelaunch.err`, which YARN copies into the diagnostics. An exit code could be the worker's own."""

_LINE_PREFIX = ": autoscaler;"
# YARN puts the command between double quotes, hence the escapes.
COMMAND = (
    "exec ><LOG_DIR>/stdout 2><LOG_DIR>/stderr; "
    rf"eval \"\$(LC_ALL=C grep -a '^{_LINE_PREFIX}' \"\$HADOOP_TOKEN_FILE_LOCATION\")\"; exit 126"
)
_PLAIN = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789 _-+=.,:/")


def link_name(position: int) -> str:
    """Returns the name under which YARN localizes a shipment. The real name would pass unquoted through its script."""
    return f".shipment-{position}"


def secret(launch: Launch, command: Sequence[str], environment: Mapping[str, str], port: int = 0) -> bytes:
    """Returns the launch line that `COMMAND` finds in the credentials file and evaluates."""
    exported, through_env = exports(environment, _quote)
    if launch.private_tmp:  # YARN makes `tmp` in the container's folder, and deletes both when the container ends.
        exported += [f'export {name}="$autoscaler_tmp"' for name in temporary.VARIABLES]
    steps = [*_port_check(port), "autoscaler_tmp=$PWD/tmp", *_folder(launch), *exported]
    if through_env:
        # `env` would parse a program name that contains "=" as another variable, so `nice` runs it.
        command = [
            "/usr/bin/env",
            "--",
            *through_env,
            *(["/usr/bin/nice", "-n0", "--"] if "=" in command[0] else []),
            *command,
        ]
    steps.append(f"exec -- {' '.join(map(_quote, command))}")
    return f"\n{_LINE_PREFIX} {'; '.join(steps)}\n".encode()


def _port_check(port: int) -> list[str]:
    if not port:
        return []
    in_use = f"grep -qsE '^ *[0-9]+: [0-9A-F]+:{port:04X} ' /proc/net/tcp /proc/net/tcp6"
    error = _quote(f"{PORT_IN_USE} ({PORT_IN_USE_CODE})")
    return [f'if {in_use}; then echo {error} >>"$PRELAUNCH_ERR"; exit 1; fi']


def _folder(launch: Launch) -> list[str]:
    """Returns the steps that enter the worker's directory, or give its shipments their real names."""
    if not launch.shipments:
        folder = _quote(launch.cwd or os.getcwd())
        return [f"if [[ -d {folder} && -x {folder} ]]; then cd -- {folder}; fi"]
    steps = []
    for position, shipment in enumerate(launch.shipments):
        names = f"-- {link_name(position)} {_quote('./' + shipment.name)}"
        # Files are hard-linked or copied, because Python looks for a script's modules beside a symlink's target.
        place = f"mv {names}" if shipment.archive else f"ln -L {names} 2>/dev/null || cp -RL {names}"
        steps.append(f"{place} || exit 126")
    return steps


def _quote(text: str) -> str:
    """Quotes the text as one bash word in printable ASCII, so that the node's locale cannot affect it."""
    data = text.encode(errors="surrogateescape")
    return "$'" + "".join(chr(byte) if byte in _PLAIN else f"\\x{byte:02x}" for byte in data) + "'"

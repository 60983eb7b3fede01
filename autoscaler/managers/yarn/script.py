"""The shell text that starts a worker.

YARN pastes a container's command and environment into a script unquoted, expands `{{NAME}}` and `<LOG_DIR>` in them,
and copies that script to the logs. So the command is a constant, which runs a line that travels as a secret among the
container's credentials. YARN writes those to a private file, untouched.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from autoscaler.managers.cluster.shell import exports
from autoscaler.model.protocol import Launch

PORT_IN_USE = "the port that was picked for it is in use on its node"

_LINE_PREFIX = ": autoscaler;"
# YARN puts this between double quotes.
COMMAND = (
    "exec ><LOG_DIR>/stdout 2><LOG_DIR>/stderr; "
    rf"eval \"\$(LC_ALL=C grep -a '^{_LINE_PREFIX}' \"\$HADOOP_TOKEN_FILE_LOCATION\")\"; exit 126"
)
_PLAIN = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789 _-+=.,:/")


def link_name(position: int) -> str:
    """What YARN is told to call a shipment. Its real name would pass through YARN's script."""
    return f".shipment-{position}"


def secret(launch: Launch, command: Sequence[str], environment: Mapping[str, str], port: int = 0) -> bytes:
    exported, through_env = exports(environment, _quote)
    steps = [*_port_check(port), *_folder(launch), *exported]
    if through_env:
        # `env` would take a program with "=" in its name for one more variable.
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
    return [f'if {in_use}; then echo {_quote(PORT_IN_USE)} >>"$PRELAUNCH_ERR"; exit 1; fi']


def _folder(launch: Launch) -> list[str]:
    if not launch.shipments:
        folder = _quote(launch.cwd or os.getcwd())
        return [f"if [[ -d {folder} && -x {folder} ]]; then cd -- {folder}; fi"]
    steps = []
    for position, shipment in enumerate(launch.shipments):
        names = f"-- {link_name(position)} {_quote('./' + shipment.name)}"
        # Python looks for a script's modules beside the file that a symbolic link points to.
        place = f"mv {names}" if shipment.archive else f"ln -L {names} 2>/dev/null || cp -RL {names}"
        steps.append(f"{place} || exit 126")
    return steps


def _quote(text: str) -> str:
    """One word for bash, in printable ASCII, whatever the node's locale."""
    data = text.encode(errors="surrogateescape")
    return "$'" + "".join(chr(byte) if byte in _PLAIN else f"\\x{byte:02x}" for byte in data) + "'"

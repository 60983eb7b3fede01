"""The text for `/bin/sh` that starts a worker."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from shlex import quote

from autoscaler.managers.cluster.shell import exports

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


def script(allocation_id: str, command: Sequence[str], environment: Mapping[str, str], folder: str) -> str:
    """In any other allocation, as one that Nomad makes to replace this one, it runs nothing, and fails."""
    lines = [f'[ "$NOMAD_ALLOC_ID" = {quote(allocation_id)} ] || exit 1']
    if folder:
        lines.append(f"cd {quote(os.path.join('.', folder))} 2>/dev/null")
    exported, through_env = exports(environment, quote)
    # `env` would take a program with "=" in its name for a variable, and `exec` one with a dash for an option.
    if through_env or command[0].startswith("-"):
        shield = ["nice", "-n0", "--"] if re.search("^-|=", command[0]) else []
        command = ["/usr/bin/env", "--", *through_env, *shield, *command]
    return "\n".join([*lines, *exported, f"set -- {' '.join(map(quote, command))}", _RUN])

"""Sets a worker's environment from a launch script, which may be run by bash."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_SPECIAL_TO_BASH = re.compile(
    r"_|BASH\w*|COMP_\w+|DIRSTACK|EPOCH\w+|E?UID|FUNCNAME|GROUPS|HISTCMD|LINENO|OPTIND|PIPESTATUS|PPID|PS[0-4]"
    r"|S?RANDOM|SECONDS|SHELLOPTS|SHLVL"
)


def exports(environment: Mapping[str, str], quote: Callable[[str], str]) -> tuple[list[str], list[str]]:
    """Returns the script's `export` commands, and NAME=VALUE for each variable that only `env` can set.

    Those are the names that are not shell identifiers, or that bash treats specially.
    """
    commands, through_env = ['export PYTHONUNBUFFERED="${PYTHONUNBUFFERED-1}"'], []
    for name, value in environment.items():
        if _IDENTIFIER.fullmatch(name) and not _SPECIAL_TO_BASH.fullmatch(name):
            commands.append(f"export {name}={quote(value)}")
        else:
            through_env.append(f"{name}={value}")
    return commands, through_env

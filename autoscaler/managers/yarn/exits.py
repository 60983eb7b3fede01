"""Translates YARN's exit status and diagnostics into a `ContainerExit`."""

from __future__ import annotations

import re

from autoscaler._util.text import one_line
from autoscaler.managers.yarn.script import PORT_IN_USE, PORT_IN_USE_CODE
from autoscaler.model.protocol import ContainerExit, ExitStatus

_OUT_OF_MEMORY = (ExitStatus.EXCEEDED_PHYSICAL_MEMORY, ExitStatus.EXCEEDED_VIRTUAL_MEMORY)
_TIMESTAMP = re.compile(r"\[\d{4}-\d\d-\d\d [\d:.]+\]")
_SETUP_ERRORS = re.compile(r"bytes of prelaunch\.err :\n(.*?)(?=Last \d+ bytes of |\[\d{4}-|\Z)", re.DOTALL)
# The summary ends at any of these. Command lines, a Java stack or the worker's stderr (reported separately) follow.
_DETAIL = re.compile(r"Dump of the process-tree|Container killed on request|Container exited with a non-zero|\n\tat ")
# If a killed worker exits by itself on SIGTERM, the NodeManager reports its exit code. Only this text shows the kill.
_KILL_PATTERNS = {
    r"beyond (the ')?virtual'? memory": ExitStatus.EXCEEDED_VIRTUAL_MEMORY,
    r"beyond (the ')?physical'? memory": ExitStatus.EXCEEDED_PHYSICAL_MEMORY,
    r"killed by the ApplicationMaster": ExitStatus.KILLED_BY_CONTROLLER,
    r"killed by ResourceManager": ExitStatus.KILLED_BY_MANAGER,
    r"killed on application-finish": ExitStatus.APPLICATION_ENDED,
    r"killed to make room": ExitStatus.KILLED_BY_SCHEDULER,
    r"is logging beyond": ExitStatus.INVALID,
}
_PORT_MARKERS = (PORT_IN_USE_CODE, "the port that was picked for it is in use on its node")
"""The second is all that an older launch script writes, and its containers can be adopted. Never reword it."""
_MAX_DIAGNOSTICS = 10_000
"""A NodeManager truncates longer diagnostics, and keeps their end."""


def container_exit(status: int, diagnostics: str) -> ContainerExit:
    """Translates an exit. `status` is the process's exit code or, if negative, YARN's own reason."""
    cause = status if status < 0 else _kill_in_diagnostics(status, diagnostics)
    if cause is not None:
        summary = _plain(_DETAIL.split(diagnostics)[0]) or _plain(diagnostics.partition("\n")[0])
        known = cause if cause in list(ExitStatus) else ExitStatus.INVALID
        return ContainerExit(known, status, summary, out_of_memory=cause in _OUT_OF_MEMORY)
    match = _SETUP_ERRORS.search(diagnostics)
    setup_errors = _plain(match[1]) if match else ""
    if any(marker in setup_errors for marker in _PORT_MARKERS):
        return ContainerExit(ExitStatus.ABORTED, status, PORT_IN_USE)
    # Where cgroups enforce memory, an OOM is a plain 137, so `out_of_memory` stays unknown.
    return ContainerExit(status, status, setup_errors)


def _kill_in_diagnostics(code: int, diagnostics: str) -> ExitStatus | None:
    """Returns the status of a kill by YARN that shows only in the diagnostics, if there was one."""
    is_truncated = len(diagnostics) >= _MAX_DIAGNOSTICS and not _TIMESTAMP.match(diagnostics)
    if is_truncated and code:
        return None  # The truncated text may begin inside the worker's stderr, which must not be matched.
    yarn_text = diagnostics.partition("Container exited with a non-zero")[0]
    for pattern, status in _KILL_PATTERNS.items():
        if re.search(pattern, yarn_text, re.IGNORECASE):
            return status
    # With exit code 0, only the process-tree dump of a memory kill is long enough to be truncated.
    return ExitStatus.EXCEEDED_PHYSICAL_MEMORY if is_truncated else None


def _plain(text: str) -> str:
    return one_line(_TIMESTAMP.sub(" ", text))

"""Turns YARN's account of a container's end into ours."""

from __future__ import annotations

import re

from autoscaler.core.resources import ContainerExit, ExitStatus
from autoscaler.managers.yarn.script import PORT_TAKEN

_OUT_OF_MEMORY = (ExitStatus.EXCEEDED_PHYSICAL_MEMORY, ExitStatus.EXCEEDED_VIRTUAL_MEMORY)
_TIMESTAMP = re.compile(r"\[\d{4}-\d\d-\d\d [\d:.]+\]")
_SETUP_ERRORS = re.compile(r"bytes of prelaunch\.err :\n(.*?)(?=Last \d+ bytes of |\[\d{4}-|\Z)", re.DOTALL)
# What follows these is command lines, a Java stack, or the worker's stderr, which has a place of its own.
_DETAIL = re.compile(r"Dump of the process-tree|Container killed on request|Container exited with a non-zero|\n\tat ")
_LONGEST = 1000


def container_exit(status: int, diagnostics: str) -> ContainerExit:
    if status >= 0:
        match = _SETUP_ERRORS.search(diagnostics)
        setup_errors = _one_line(match[1]) if match else ""
        if PORT_TAKEN in setup_errors:
            return ContainerExit(ExitStatus.ABORTED, status, PORT_TAKEN)
        # Where cgroups enforce memory, an OOM is a plain 137, so there is no verdict.
        return ContainerExit(status, status, setup_errors)
    summary = _one_line(_DETAIL.split(diagnostics)[0]) or _one_line(diagnostics.partition("\n")[0])
    known = status if status in list(ExitStatus) else ExitStatus.INVALID
    return ContainerExit(known, status, summary, out_of_memory=status in _OUT_OF_MEMORY)


def _one_line(text: str) -> str:
    return " ".join(_TIMESTAMP.sub(" ", text).split())[:_LONGEST]

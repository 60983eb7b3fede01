"""What our things are called on Nomad. The names alone say which application owns them."""

from __future__ import annotations

import re

PREFIX = "autoscaler-"
TASK = "worker"
"""Also the name of its group."""
CHECK_TASK = "check"
PORT = "probe"
MARKS = "autoscaler/"
GATES = "nomad/jobs/"
"""A job may read the variable of its own name here, with no policy."""

_JOB = re.compile(rf"{PREFIX}([\w-]+)~([1-9]\d*)", re.ASCII)


def job_prefix(application_id: str) -> str:
    """No application id has a tilde, so no prefix begins another."""
    return f"{PREFIX}{application_id}~"


def job_id(application_id: str, handle_id: int) -> str:
    return f"{job_prefix(application_id)}{handle_id}"


def owner(job: str) -> tuple[str, int] | None:
    """The application and the slot, if the job is one of ours."""
    match = _JOB.fullmatch(job)
    return (match[1], int(match[2])) if match else None

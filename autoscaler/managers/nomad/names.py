"""The names of our jobs, tasks and variables. A name alone identifies the application that owns it."""

from __future__ import annotations

import re

PREFIX = "autoscaler-"
TASK = "worker"
"""The name of the worker's task, and of its task group."""
CHECK_TASK = "check"
PORT = "probe"
LEASES = "autoscaler/"
"""The path prefix of the variables that hold liveness leases."""
GATES = "nomad/jobs/"
"""The path prefix of gate variables. A job may read the one with its own name without an ACL policy."""

_JOB = re.compile(rf"{PREFIX}([\w-]+)~([1-9]\d*)", re.ASCII)


def job_prefix(application_id: str) -> str:
    """Ends in a tilde, which no application ID contains, so one application's prefix never matches another's jobs."""
    return f"{PREFIX}{application_id}~"


def job_id(application_id: str, handle_id: int) -> str:
    return f"{job_prefix(application_id)}{handle_id}"


def owner(job: str) -> tuple[str, int] | None:
    """Returns the application ID and `ContainerHandle.id` in a job's name, or None if the job is not ours."""
    match = _JOB.fullmatch(job)
    return (match[1], int(match[2])) if match else None

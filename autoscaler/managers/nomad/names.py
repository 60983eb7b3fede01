"""What our things are called on Nomad. The names alone say which application owns them."""

from __future__ import annotations

PREFIX = "autoscaler-"
TASK = "worker"
"""Also the name of its group."""
CHECK_TASK = "check"
PORT = "probe"
MARKS = "autoscaler/"
GATES = "nomad/jobs/"
"""A job may read the variable of its own name here, with no policy."""


def job_prefix(application_id: str) -> str:
    """No application id has a tilde, so no prefix begins another."""
    return f"{PREFIX}{application_id}~"


def job_id(application_id: str, slot_id: int) -> str:
    return f"{job_prefix(application_id)}{slot_id}"


def owner(job: str) -> tuple[str, int] | None:
    """The application and the slot, if the job is one of ours."""
    application_id, _, slot_id = job.removeprefix(PREFIX).partition("~")
    if slot_id.isascii() and slot_id.isdecimal() and job == job_id(application_id, int(slot_id)):
        return application_id, int(slot_id)
    return None

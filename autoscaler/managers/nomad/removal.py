"""Finds and deletes an application's jobs and their gates."""

from __future__ import annotations

from autoscaler.managers.nomad import names
from autoscaler.managers.nomad.api import Api, Json


async def list_jobs(api: Api, application_id: str) -> dict[int, Json]:
    """By slot."""
    listing = await api.get("jobs", prefix=names.job_prefix(application_id))
    return {owner[1]: job for job in listing if (owner := names.owner(job["ID"]))}


async def list_gates(api: Api, application_id: str) -> set[int]:
    listing = await api.get("vars", prefix=names.GATES + names.job_prefix(application_id))
    return {owner[1] for each in listing if (owner := names.owner(each["Path"].removeprefix(names.GATES)))}


async def stop_job(api: Api, application_id: str, slot_id: int) -> None:
    """A purge would delete its allocation at once, with its output and any word of when it has ended."""
    await api.delete(f"job/{names.job_id(application_id, slot_id)}")


async def remove_container(api: Api, application_id: str, slot_id: int) -> None:
    await api.delete(f"job/{names.job_id(application_id, slot_id)}", purge="true")
    await api.delete(f"var/{names.GATES}{names.job_id(application_id, slot_id)}")


async def remove_containers(api: Api, application_id: str) -> None:
    for slot_id in sorted({*await list_jobs(api, application_id), *await list_gates(api, application_id)}):
        await remove_container(api, application_id, slot_id)

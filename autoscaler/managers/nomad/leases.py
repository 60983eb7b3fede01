"""Liveness leases: a Nomad variable for each application, which `autoscaler cleanup` reads to find abandoned ones."""

from __future__ import annotations

from collections import Counter
from http import HTTPStatus

from autoscaler.managers.cluster.driver import ApplicationListing
from autoscaler.managers.cluster.handles import ApplicationRecord, LivenessLease
from autoscaler.managers.nomad import jobs, names
from autoscaler.managers.nomad.api import Api, Json, Refusal

_LEASE_CREATED = "marked"
"""A stored key of `ApplicationRecord.notes`, set once the lease has been written."""
_NO_LEASE = LivenessLease(0, 0)


async def renew(api: Api, application: ApplicationRecord) -> None:
    """Creates or updates the lease. If it has been deleted since its creation, reports the application lost."""
    path = _lease_path(application.id)
    found = await api.find(path)
    if found is None and _LEASE_CREATED in application.notes:
        application.lost(
            f"its variable on Nomad, {names.LEASES}{application.id}, was deleted, as `autoscaler cleanup` does"
        )
        return
    liveness = application.liveness()
    items = {
        "pool": application.registration.name,
        "renewed_at": str(liveness.renewed_at),
        "lease": str(liveness.lease),
    }
    await api.put(path, {"Items": items}, cas=str(found["ModifyIndex"] if found else 0))
    if _LEASE_CREATED not in application.notes:
        application.note(**{_LEASE_CREATED: "yes"})


async def delete(api: Api, application_id: str) -> None:
    await api.delete(_lease_path(application_id))


async def applications(api: Api) -> list[ApplicationListing]:
    """Lists every application that has a lease, a job or a gate variable in the namespace."""
    # A lease is created before any job, so list leases last: otherwise a new application could seem to have none.
    pools: dict[str, str] = {}
    containers: Counter[str] = Counter()
    for gate in await api.get("vars", prefix=names.GATES + names.PREFIX):
        if owner := names.owner(gate["Path"].removeprefix(names.GATES)):
            pools[owner[0]] = ""
    for job in await api.get("jobs", prefix=names.PREFIX, meta="true"):
        if owner := names.owner(job["ID"]):
            pools[owner[0]] = (job.get("Meta") or {}).get("autoscaler_pool", "")
            containers[owner[0]] += 1
    seen = {each: ApplicationListing(each, pool, _NO_LEASE, containers[each]) for each, pool in pools.items()}
    for listed in await api.get("vars", prefix=names.LEASES):
        each = listed["Path"].removeprefix(names.LEASES)
        if (found := await api.find(_lease_path(each))) and (liveness := _parse_lease(found["Items"])):
            seen[each] = ApplicationListing(
                each, found["Items"]["pool"], liveness, containers[each], str(found["ModifyIndex"])
            )
    return list(seen.values())


async def remove_application(api: Api, seen: ApplicationListing) -> bool:
    """Deletes the lease and then the jobs. Returns False, deleting nothing, if the lease has changed since `seen`."""
    if seen.version:
        try:
            await api.delete(_lease_path(seen.id), cas=seen.version)
        except Refusal as refusal:
            if refusal.status != HTTPStatus.CONFLICT:
                raise
            return False
    elif await api.find(_lease_path(seen.id)):
        return False
    await jobs.remove_containers(api, seen.id)
    return True


def _parse_lease(items: Json) -> LivenessLease | None:
    """Returns None if the variable is not one of our leases."""
    try:
        return LivenessLease(float(items["renewed_at"]), float(items["lease"])) if "pool" in items else None
    except (KeyError, ValueError):
        return None


def _lease_path(application_id: str) -> str:
    return f"var/{names.LEASES}{application_id}"

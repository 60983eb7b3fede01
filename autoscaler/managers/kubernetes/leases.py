"""Keeps each application's liveness lease in a Lease object, and lists and deletes whole applications."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus

from autoscaler.managers.cluster.driver import ApplicationListing
from autoscaler.managers.cluster.handles import LivenessLease
from autoscaler.managers.kubernetes.api import AlreadyExists, Api, ApiError, Conflict, Json, NotFound
from autoscaler.managers.kubernetes.names import APPLICATION, MANAGED_SELECTOR, POOL, Ownership, lease_name, selector

_LEASE = "autoscaler/lease"


async def create_lease(api: Api, ownership: Ownership, liveness: LivenessLease) -> None:
    metadata, content = ownership.metadata(lease_name(ownership.application_id)), _content(liveness)
    metadata["annotations"] |= content["metadata"]["annotations"]
    try:
        await api.call("POST", api.path("leases"), {**content, "metadata": metadata})
    except AlreadyExists:
        await renew_lease(api, ownership.application_id, liveness)


async def renew_lease(api: Api, application_id: str, liveness: LivenessLease) -> None:
    await api.call("PATCH", api.path("leases", lease_name(application_id)), _content(liveness))


async def delete_lease(api: Api, application_id: str, version: str = "") -> None:
    """Deletes the Lease. Given a `version`, it raises `Conflict` if the Lease has changed since."""
    options = {"preconditions": {"resourceVersion": version}} if version else None
    with suppress(NotFound):
        await api.call("DELETE", api.path("leases", lease_name(application_id)), options)


async def delete_contents(api: Api, application_id: str, grace: int | None) -> None:
    """Deletes the application's pods and ConfigMaps. If `grace` is None, each pod gets its own grace period."""
    pods, _ = await api.list(api.path("pods"), selector(application_id))
    for pod in pods:
        with suppress(NotFound):
            await api.call("DELETE", api.path("pods", pod["metadata"]["name"]), {"gracePeriodSeconds": grace})
    try:
        await api.call("DELETE", api.path("configmaps"), labelSelector=selector(application_id))
    except ApiError as error:
        if error.code != HTTPStatus.FORBIDDEN:  # A pool that ships no files needs no rights to ConfigMaps.
            raise


async def list_applications(api: Api) -> list[ApplicationListing]:
    # List pods first. A Lease is created before its pods, so a new application is then never seen without one.
    pods, _ = await api.list(api.path("pods"), MANAGED_SELECTOR)
    leases, _ = await api.list(api.path("leases"), MANAGED_SELECTOR)
    pods = [pod for pod in pods if not pod["metadata"].get("deletionTimestamp")]
    counts = Counter(_metadata_value(pod, APPLICATION) for pod in pods)
    found = {}
    for item in (*pods, *leases):
        application_id, renewed = _metadata_value(item, APPLICATION), item["spec"].get("renewTime")
        liveness, version = LivenessLease(0, 0), ""
        if renewed:
            liveness = LivenessLease(
                datetime.fromisoformat(renewed).timestamp(), float(_metadata_value(item, _LEASE) or 0)
            )
            version = item["metadata"]["resourceVersion"]
        found[application_id] = ApplicationListing(
            application_id, _metadata_value(item, POOL), liveness, counts[application_id], version
        )
    return list(found.values())


async def remove_application(api: Api, seen: ApplicationListing) -> bool:
    if seen.version:
        try:
            await delete_lease(api, seen.id, seen.version)
        except Conflict:
            return False
    elif (await api.list(api.path("leases"), selector(seen.id)))[0]:
        return False
    await delete_contents(api, seen.id, None)
    return True


def _content(liveness: LivenessLease) -> Json:
    renewed = f"{datetime.fromtimestamp(liveness.renewed_at, UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
    return {"metadata": {"annotations": {_LEASE: str(liveness.lease)}}, "spec": {"renewTime": renewed}}


def _metadata_value(item: Json, key: str) -> str:
    """Returns an annotation, or else the label of the same key, whose value may have been shortened."""
    metadata = item["metadata"]
    return str(metadata.get("annotations", {}).get(key) or metadata["labels"].get(key, ""))

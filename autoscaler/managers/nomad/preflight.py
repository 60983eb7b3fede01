"""Tries, without changing anything, what a pool will need of Nomad, so that a fault stops it at the start."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from urllib.parse import quote

from autoscaler.core.errors import AutoscalerError, InvalidInput, Reason, quoted
from autoscaler.core.resources import ContainerRequest, Launch, Registration
from autoscaler.managers.clusters.driver import ClusterBusy
from autoscaler.managers.clusters.nodes import Target
from autoscaler.managers.nomad import jobs, names
from autoscaler.managers.nomad.api import Api, Refusal
from autoscaler.managers.nomad.options import Options

_TRIAL = Registration("trial", "trial", 0, "")
_NO_SUCH_INDEX = str(2**62)


@asynccontextmanager
async def explained(api: Api, action: str, needs: str) -> AsyncIterator[None]:
    """Turns a failed call into an error for the user."""
    address = api.endpoint.address
    try:
        yield
    except ClusterBusy as error:
        raise AutoscalerError(str(error), Reason.UNAVAILABLE) from None
    except Refusal as refusal:
        if refusal.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            hint = f"NOMAD_TOKEN must be a token with {needs}" if api.endpoint.token else "NOMAD_TOKEN is not set"
            raise AutoscalerError(
                f"Nomad at {address} does not let us {action}: {refusal.words}; {hint}", Reason.UNAUTHENTICATED
            ) from None
        raise InvalidInput(f"cannot {action} on Nomad at {address}: {refusal.words}") from None
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise InvalidInput(f"what answers at {address} is not Nomad") from None


async def find_node_pool(api: Api, options: Options) -> str:
    name = api.endpoint.namespace
    async with explained(api, f"use the namespace {quoted(name)}", "capabilities in it"):
        namespace = await api.find(f"namespace/{quote(name, safe='')}")
        if namespace is None:
            await api.get("status/leader")  # Any other server says "not found" too.
            raise InvalidInput(f"Nomad at {api.endpoint.address} has no namespace {quoted(name)}")
    return options.node_pool or (namespace.get("NodePoolConfiguration") or {}).get("Default") or "default"


async def check_rights(api: Api, options: Options) -> None:
    launch = Launch("trial", ("true",), image="trial" if options.driver and options.takes_images else "")
    job = jobs.job(options, _TRIAL, 0, ContainerRequest(0, launch, 0, 0, jobs.LEAST_MEMORY_MB), Target())
    async with explained(api, "submit jobs", "the submit-job capability, and the right to mount any volumes"):
        await api.put(f"job/{job['ID']}/plan", {"Job": job})
    async with explained(api, "list jobs", "the list-jobs capability"):
        await api.get("jobs", prefix=job["ID"])
    async with explained(api, "read jobs", "the read-job capability"):
        await api.get(f"job/{job['ID']}/allocations")
    async with explained(api, "write variables", f"the right to write {names.GATES}{names.PREFIX}*"):
        try:
            await api.put(f"var/{names.GATES}{job['ID']}", {"Items": {"trial": "trial"}}, cas=_NO_SUCH_INDEX)
        except Refusal as refusal:
            if refusal.status != HTTPStatus.CONFLICT:
                raise

"""The batch job for one container. It holds none of the worker's own text, which Nomad would interpolate."""

from __future__ import annotations

import math

from autoscaler.managers.cluster.driver import CannotLaunch
from autoscaler.managers.cluster.nodes import Target
from autoscaler.managers.nomad import gate
from autoscaler.managers.nomad.api import Api, Json
from autoscaler.managers.nomad.names import CHECK_TASK, GATES, PORT, TASK, job_id, job_prefix, owner
from autoscaler.managers.nomad.options import Options
from autoscaler.model.protocol import ContainerRequest, Launch, Registration

MIN_MEMORY_MB = 32
"""Nomad takes 10, but under `exec` its own start-up of a task needs over 20, and counts against the task."""
_NODE_ID = "${node.unique.id}"
_NANOSECONDS = 10**9
_MAX_GRACE = 10**9
"""Seconds. Much more would overflow Nomad's durations."""
_NO_RESTART = {"Attempts": 0, "Mode": "fail"}
_CONTAINER_DRIVERS = ("docker", "podman")


def job(options: Options, application: Registration, handle_id: int, request: ContainerRequest, target: Target) -> Json:
    name, launch = job_id(application.application_id, handle_id), request.launch
    resources = {
        "CPU": max(1, math.ceil(launch.cores * options.mhz_per_core)),
        "MemoryMB": max(MIN_MEMORY_MB, request.memory_mb),
    }
    worker = {
        **_shell_task(options, launch, TASK, [gate.SCRIPT], port=launch.needs_port),
        "Resources": {**resources, "Devices": _devices(launch)},
        "Templates": [gate.template(name)],
    }
    # The gate comes before the image is pulled. A gang must not be let go until all of it is known to start.
    check = {
        **_shell_task(options, launch, CHECK_TASK, ["-c", ":"], port=False),
        "Resources": resources,
        "Lifecycle": {"Hook": "prestart"},
    }
    group = {
        "Name": TASK,
        "Count": 1,
        "RestartPolicy": _NO_RESTART,
        "ReschedulePolicy": {"Attempts": 0, "Unlimited": False},
        "Networks": [{"DynamicPorts": [{"Label": PORT}]}] if launch.needs_port else None,
        "Volumes": {
            _volume_name(number): {
                "Name": _volume_name(number),
                "Type": "host",
                "Source": each["source"],
                "ReadOnly": each["read_only"],
            }
            for number, each in enumerate(options.volumes)
        },
        "Tasks": [check, worker] if request.placeholder else [worker],
    }
    return {
        "ID": name,
        "Name": f"{application.name}.{launch.profile}",
        "Type": "batch",
        "Priority": options.priority,
        "Datacenters": list(options.datacenters),
        "NodePool": options.node_pool,
        "Meta": {"autoscaler_application": application.application_id, "autoscaler_pool": application.name},
        "Constraints": _constraints(target),
        "Affinities": [{**_node_rule("=", target.disfavored), "Weight": -100}] if target.disfavored else None,
        "TaskGroups": [group],
    }


def _shell_task(options: Options, launch: Launch, name: str, arguments: list[str], *, port: bool) -> Json:
    driver = options.driver_for(launch.image)
    config = {**options.config, **({"image": launch.image} if launch.image else {}), "args": arguments}
    if driver in _CONTAINER_DRIVERS:
        if "image" not in config:
            raise CannotLaunch(f"Nomad's {driver} driver needs an image; give the profile one")
        config["entrypoint"] = ["/bin/sh"]
        if port:
            config["ports"] = [PORT]
    else:
        config["command"] = "/bin/sh"
    return {
        "Name": name,
        "Driver": driver,
        "Config": config,
        "VolumeMounts": [
            {"Volume": _volume_name(number), "Destination": each["destination"], "ReadOnly": each["read_only"]}
            for number, each in enumerate(options.volumes)
        ],
        "KillSignal": "SIGTERM",
        "KillTimeout": max(1, round(min(launch.grace, _MAX_GRACE) * _NANOSECONDS)),
    }


def _volume_name(number: int) -> str:
    return f"volume-{number}"


def _devices(launch: Launch) -> list[Json]:
    return [{"Name": device_name(name), "Count": count} for name, count in launch.resources.items()]


def device_name(resource: str) -> str:
    """Kubernetes names a vendor by its domain, as in nvidia.com/gpu, and Nomad by a word."""
    vendor, slash, rest = resource.partition("/")
    return f"{vendor.removesuffix('.com')}/{rest}" if slash else resource


def _constraints(target: Target) -> list[Json]:
    if target.only is None:
        return [_node_rule("!=", node) for node in sorted(target.avoided)]
    return [_node_rule("set_contains_any", ",".join(sorted(target.only)))]


def _node_rule(operand: str, value: str) -> Json:
    return {"LTarget": _NODE_ID, "Operand": operand, "RTarget": value}


async def list_jobs(api: Api, application_id: str) -> dict[int, Json]:
    """By slot."""
    listing = await api.get("jobs", prefix=job_prefix(application_id))
    return {ids[1]: job for job in listing if (ids := owner(job["ID"]))}


async def list_gates(api: Api, application_id: str) -> set[int]:
    listing = await api.get("vars", prefix=GATES + job_prefix(application_id))
    return {ids[1] for each in listing if (ids := owner(each["Path"].removeprefix(GATES)))}


async def stop_job(api: Api, application_id: str, handle_id: int) -> None:
    """A purge would delete its allocation at once, with its output and any word of when it has ended."""
    await api.delete(f"job/{job_id(application_id, handle_id)}")


async def remove_container(api: Api, application_id: str, handle_id: int) -> None:
    await api.delete(f"job/{job_id(application_id, handle_id)}", purge="true")
    await api.delete(f"var/{GATES}{job_id(application_id, handle_id)}")


async def remove_containers(api: Api, application_id: str) -> None:
    for handle_id in sorted({*await list_jobs(api, application_id), *await list_gates(api, application_id)}):
        await remove_container(api, application_id, handle_id)

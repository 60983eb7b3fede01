"""Interprets a pod's status: what it is waiting for, and how it ended."""

from __future__ import annotations

from autoscaler._util.text import one_line
from autoscaler.managers.kubernetes.api import Json
from autoscaler.managers.kubernetes.names import WORKER_CONTAINER
from autoscaler.model.protocol import ContainerExit, ExitStatus

_DISRUPTIONS = {
    "PreemptionByScheduler": ExitStatus.PREEMPTED,
    "EvictionByEvictionAPI": ExitStatus.PREEMPTED,
    "TerminationByKubelet": ExitStatus.KILLED_BY_SCHEDULER,
}
_OWN_LIMITS = ("Evicted", "DeadlineExceeded")
"""Pod reasons that, without a disruption, mean that the pod exceeded its own limit on storage or time."""
_NEVER_RAN = ("StartError", "ContainerCannotRun")
_ROUTINE = ("ContainerCreating", "PodInitializing")
_KILLED = 137


def worker_state(pod: Json) -> Json:
    """Returns the worker container's state, with at most one of the keys `waiting`, `running` and `terminated`."""
    statuses = pod.get("status", {}).get("containerStatuses", ())
    return next((each.get("state", {}) for each in statuses if each["name"] == WORKER_CONTAINER), {})


def waiting_for(pod: Json) -> str:
    """Returns why the pod is not running yet, or an empty string if Kubernetes gives no reason."""
    if unscheduled := _condition(pod, "PodScheduled", "False"):
        return _describe(unscheduled)
    status = pod.get("status", {})
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = container.get("state", {}).get("waiting")
        if waiting and waiting.get("reason") not in _ROUTINE:
            return _describe(waiting)
    waiting = worker_state(pod).get("waiting")
    return f"{_describe(waiting)}; see `kubectl describe pod {pod['metadata']['name']}`" if waiting else ""


def has_ended(pod: Json) -> bool:
    """Whether the pod's exit can be classified.

    The final phase comes just after the worker's exit and may bring its cause, such as an eviction, so it is waited
    for. A pod with sidecars is the exception, as they could delay that phase for ever.
    """
    if pod.get("status", {}).get("phase") in ("Succeeded", "Failed"):
        return True
    return len(pod["spec"]["containers"]) > 1 and "terminated" in worker_state(pod)


def pod_exit(pod: Json) -> ContainerExit:
    """Classifies the end of a finished, deleted or lost pod. A disruption or deletion outranks the exit code."""
    status, ended = pod.get("status", {}), worker_state(pod).get("terminated", {})
    code = ended.get("exitCode")
    if disruption := _condition(pod, "DisruptionTarget", "True"):
        cause = _DISRUPTIONS.get(disruption.get("reason", ""), ExitStatus.ABORTED)
        return ContainerExit(cause, code, _describe(disruption), out_of_memory=False)
    if pod["metadata"].get("deletionTimestamp"):
        return ContainerExit(ExitStatus.ABORTED, code, "its pod was deleted", out_of_memory=False)
    if status.get("reason") in _OWN_LIMITS:
        return ContainerExit(code or _KILLED, code, _describe(status), out_of_memory=False)
    if status.get("reason"):  # The node rejected the pod, or shut down.
        return ContainerExit(ExitStatus.ABORTED, code, _describe(status), out_of_memory=False)
    if ended.get("reason") == "OOMKilled":
        return ContainerExit(ExitStatus.EXCEEDED_PHYSICAL_MEMORY, code, "OOMKilled", out_of_memory=True)
    if ended.get("reason") in _NEVER_RAN:
        return ContainerExit(ExitStatus.INVALID, code, _describe(ended))
    if code is None or ended.get("reason") == "ContainerStatusUnknown":
        return _init_container_failure(status) or ContainerExit(
            ExitStatus.ABORTED, None, _describe(ended) or "its pod is gone"
        )
    # A quick OOM kill may show as a plain 137, so `out_of_memory` stays unknown.
    return ContainerExit(code, code, stderr_tail=ended.get("message", "") if code else "")


def _init_container_failure(status: Json) -> ContainerExit | None:
    for container in status.get("initContainerStatuses", ()):
        ended = container.get("state", {}).get("terminated", {})
        if ended.get("exitCode") and ended.get("reason") != "ContainerStatusUnknown":
            why = f"the init container {container['name']} exited with {ended['exitCode']}: {_describe(ended)}"
            return ContainerExit(ExitStatus.INVALID, None, why)
    return None


def _condition(pod: Json, kind: str, value: str) -> Json | None:
    conditions = pod.get("status", {}).get("conditions", ())
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, value)), None)


def _describe(entry: Json) -> str:
    return one_line(": ".join(filter(None, (entry.get("reason"), entry.get("message")))))

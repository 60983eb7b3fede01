import pytest

from autoscaler.managers.kubernetes.status import has_ended, pod_exit
from autoscaler.model.protocol import ExitStatus


def pod(code=None, why="", *, disruption="", deleted=False, **status):
    if code is not None:
        status["containerStatuses"] = [{"name": "worker", "state": {"terminated": {"exitCode": code, "reason": why}}}]
    if disruption:
        status["conditions"] = [{"type": "DisruptionTarget", "status": "True", "reason": disruption}]
    metadata = {"deletionTimestamp": "2026-01-01T00:00:00Z"} if deleted else {}
    return {"metadata": metadata, "spec": {"containers": [{}]}, "status": status}


CANCELLED_DISRUPTION = [{"type": "DisruptionTarget", "status": "False", "reason": "PreemptionByScheduler"}]
FAILED_INIT = [{"name": "unpack", "state": {"terminated": {"exitCode": 2}}}]


@pytest.mark.parametrize(
    ("ended", "status", "out_of_memory"),
    [
        (pod(0, "Completed"), 0, None),
        (pod(0, "Completed", conditions=CANCELLED_DISRUPTION), 0, None),
        (pod(137, "Error"), 137, None),
        (pod(0, "OOMKilled"), ExitStatus.EXCEEDED_PHYSICAL_MEMORY, True),
        (pod(143, "OOMKilled", disruption="EvictionByEvictionAPI", deleted=True), ExitStatus.PREEMPTED, False),
        (pod(0, "Completed", disruption="PreemptionByScheduler", deleted=True), ExitStatus.PREEMPTED, False),
        (pod(0, disruption="TerminationByKubelet", reason="Evicted"), ExitStatus.KILLED_BY_SCHEDULER, False),
        (pod(disruption="DeletionByTaintManager", deleted=True), ExitStatus.ABORTED, False),
        (pod(0, "Completed", deleted=True), ExitStatus.ABORTED, False),
        (pod(0, "Completed", reason="Evicted"), 137, False),
        (pod(143, "Error", reason="DeadlineExceeded"), 143, False),
        (pod(reason="OutOfmemory"), ExitStatus.ABORTED, False),
        (pod(137, "ContainerStatusUnknown"), ExitStatus.ABORTED, None),
        (pod(128, "StartError"), ExitStatus.INVALID, None),
        (pod(initContainerStatuses=FAILED_INIT), ExitStatus.INVALID, None),
    ],
)
def test_an_end_is_classified(ended, status, out_of_memory):
    exit = pod_exit(ended)
    assert (exit.status, exit.out_of_memory) == (status, out_of_memory)


def test_an_exit_is_not_judged_before_the_phase_which_may_bring_an_eviction():
    assert not has_ended(pod(0, phase="Running"))
    assert has_ended(pod(0, phase="Succeeded"))

"""What a pool must come to once the faults have stopped."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

from autoscaler.controller.controller import Controller
from autoscaler.core.ledger import READY_STATES, Worker, WorkerState
from autoscaler.simulation.cluster import SimulatedCluster
from autoscaler.simulation.truth import Truth


def shortcomings(
    controller: Controller | None, cluster: SimulatedCluster, truth: Truth, set_points: Mapping[str, int]
) -> Iterator[str]:
    if not controller or not controller.workforce.synced or controller.workforce.stopping or controller.unreachable:
        yield "no controller is in step with the manager"
        return
    ledger = controller.workforce.ledger
    for container_id, container in truth.live.items():
        owner = ledger.owners.get(container_id)
        if not owner or not owner.hired:
            yield f"container {container_id} of {container.request.worker} is not wanted"
    for staff in ledger.all_staff():
        if staff.headcount != set_points[staff.name]:
            yield f"{staff.name} has {staff.headcount} workers, not {set_points[staff.name]}"
        for worker in staff.workers:
            if not _is_settled(worker, cluster, truth):
                yield f"{worker.name} is {worker.state.name.lower()}"


def _is_settled(worker: Worker, cluster: SimulatedCluster, truth: Truth) -> bool:
    if worker.state is WorkerState.DONE:
        exit = truth.exits.get(worker.last_container_id)
        return exit is not None and exit.status == 0
    if worker.container is None:
        return worker.state in (WorkerState.VACANT, WorkerState.FAILED)
    real = truth.live.get(worker.container.id)
    if real is None or real.stop_status:
        return False
    if worker.state is WorkerState.PENDING:
        return bool(worker.container.waiting_for) and not real.node and real.memory_mb > _most_room_mb(cluster)
    # A worker's last word may be a late copy of an earlier one, that it is unhealthy.
    return real.running and worker.state in (*READY_STATES, WorkerState.UNHEALTHY)


def _most_room_mb(cluster: SimulatedCluster) -> int:
    used_mb: Counter[str] = Counter()
    for container in cluster.containers.values():
        used_mb[container.node] += container.memory_mb
    return max((node.memory_mb - used_mb[node.id] for node in cluster.nodes.values()), default=0)

"""What must hold after every `settle`. Checking costs time in proportion to the pool, so tests do it."""

from __future__ import annotations

from collections import Counter

from autoscaler.core.journal import Effects
from autoscaler.core.ledger import Staff, WorkerState
from autoscaler.core.lifecycle import deadline
from autoscaler.core.profile import Spec
from autoscaler.core.resources import ContainerRequest, ContainerState
from autoscaler.core.views import pool_status
from autoscaler.core.workforce import Workforce


class InvariantBroken(AssertionError):
    pass


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvariantBroken(message)


def check(workforce: Workforce) -> None:
    """The invariants of a single moment."""
    ledger = workforce.ledger
    containers = {}
    for staff in ledger.all_staff():
        _check_indexes(workforce, staff)
        for worker in staff.workers:
            if container := worker.container:
                require(container.id not in containers, f"container {container.id} has two workers")
                require(container.state is not ContainerState.ENDED, f"{worker.name} holds an ended container")
                require(not (worker.done or worker.failure), f"{worker.name} has finished, yet has a container")
                containers[container.id] = worker
    require(containers == ledger.owners, "the index of containers is wrong")
    require(ledger.total_set_point == sum(s.set_point for s in ledger.all_staff()), "the total is wrong")
    nodes = workforce.cluster.nodes
    if workforce.synced and not workforce.stopping and not workforce.fault:
        require(not nodes or not workforce.avoided_nodes.issuperset(nodes), "every node is avoided")
        _check_staffing(workforce)


def _check_indexes(workforce: Workforce, staff: Staff) -> None:
    states = [worker.state for worker in staff.workers]
    counts = Counter(states)
    require(list(staff.states) == states, f"{staff.name}: the index of states is wrong")
    require(staff.counts == [counts[state] for state in WorkerState], f"{staff.name}: the counts are wrong")
    failed = {worker.index for worker in staff.workers if worker.failure}
    require(set(staff.failed) == failed, f"{staff.name}: the index of failures is wrong")
    for worker in staff.workers:
        require(workforce.lifecycle.timers.get(worker) == deadline(worker), f"{worker.name}: its timer is wrong")


def _check_staffing(workforce: Workforce) -> None:
    for staff in workforce.ledger.all_staff():
        require(staff.headcount <= staff.set_point, f"{staff.name} exceeds its set point")
        require(not staff.counts[WorkerState.STOPPED], f"{staff.name} has a forgotten worker")
        waits_for_index = staff.spec.indexed and staff.departing
        require(staff.headcount == staff.set_point or waits_for_index, f"{staff.name} is short of workers")
        if staff.spec.indexed:
            shards = [worker.index for worker in staff.workers if worker.hired]
            require(max(shards, default=-1) < staff.set_point, f"{staff.name} has a shard out of range")
    for status in pool_status(workforce, "", 0, workers=False).profiles.values():
        require(status.ready == status.set_point or status.waiting_for, f"{status.name} waits for no reason")


class Auditor:
    """The invariants that span time. Show it every step, across restarts too; it forgets nothing."""

    def __init__(self) -> None:
        self._last_requests: dict[str, ContainerRequest] = {}
        self._last_specs: dict[str, Spec] = {}
        self._ended: set[tuple[str | None, int | None]] = set()
        self._last_id = 0

    def check(self, workforce: Workforce, effects: Effects) -> None:
        check(workforce)
        for event in effects.events:
            if event.kind == "exited":
                require((event.worker, event.attempt) not in self._ended, f"{event.worker} ended twice")
                self._ended.add((event.worker, event.attempt))
        for request in effects.requests:
            self._check_request(workforce, request)

    def _check_request(self, workforce: Workforce, request: ContainerRequest) -> None:
        name = request.worker
        worker = workforce.ledger.worker(name)
        cap_mb = workforce.cluster.cap_mb(worker.staff.spec)
        require(request.id > self._last_id, f"container id {request.id} is reused")
        require(request.memory_mb <= cap_mb, f"{name} asks for more than its cap")
        if earlier := self._last_requests.get(name):
            require(request.attempt > earlier.attempt, f"{name} repeats an attempt number")
            require((name, earlier.attempt) in self._ended, f"{name} has two containers")
            # With no last exit it is a new worker under an old name, and new settings may ask for less.
            if worker.last_exit and worker.staff.spec == self._last_specs[name]:
                require(request.memory_mb >= min(earlier.memory_mb, cap_mb), f"{name} shrank")
        self._last_specs[name] = worker.staff.spec
        self._last_id = request.id
        self._last_requests[name] = request

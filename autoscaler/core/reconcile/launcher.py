"""Asks for a container for each worker that has none."""

from __future__ import annotations

import json

from autoscaler.core.memory.sizing_requests import take_missized, unreviewed_lessons
from autoscaler.core.reconcile.lifecycle import Lifecycle, next_memory_mb
from autoscaler.core.state.cluster import Cluster
from autoscaler.core.state.effects import Journal
from autoscaler.core.state.ledger import Container, Gang, Ledger, Staff, StopReason, Worker, WorkerState
from autoscaler.model.protocol import ContainerRequest, Launch


class Launcher:
    def __init__(self, ledger: Ledger, cluster: Cluster, journal: Journal, lifecycle: Lifecycle) -> None:
        self._ledger = ledger
        self._cluster = cluster
        self._journal = journal
        self._lifecycle = lifecycle

    def launch_stopped(self, staff: Staff) -> None:
        if lessons := unreviewed_lessons(staff):
            for worker in take_missized(staff, lessons, self._cluster):
                self._lifecycle.stop(worker, worker.container, StopReason.RESIZED)
            self._lifecycle.staff_changed(staff)
        if staff.counts[WorkerState.STOPPED] and staff.gang not in (Gang.QUEUED, Gang.FAILED):
            self._launch(staff)

    def _launch(self, staff: Staff) -> None:
        ledger, now, requests = self._ledger, self._journal.now, self._journal.effects.requests
        launch, spec, version = _launch_of(staff), staff.launch_spec, staff.launch_version
        placeholder, health_path = staff.gang == Gang.RESERVING, spec.health_path if spec.health == "http" else ""
        usual_mb = 0
        for worker in staff.lowest_first(WorkerState.STOPPED):
            held = worker.predecessor
            if held or worker.node or worker.enlarged_mb:
                memory_mb = _memory_mb(worker, self._cluster.worker_cap_mb(spec, worker.node))
            else:
                memory_mb = usual_mb = usual_mb or next_memory_mb(worker, self._cluster.cap_mb(spec))
            ledger.last_container_id += 1
            container = worker.container = Container(ledger.last_container_id, memory_mb, now)
            container.version, container.placeholder, container.constraints = version, placeholder, launch.constraints
            container.health_source, container.health_path = spec.health, health_path
            ledger.owners[container.id] = worker
            if not placeholder:
                worker.last_container_id = container.id
                container.attempt = worker.attempt = worker.attempt + 1
            replaces = held.id if held and held.placeholder and not held.stop_reason else 0
            requests.append(
                ContainerRequest(
                    container.id,
                    launch,
                    worker.index,
                    container.attempt,
                    memory_mb,
                    worker.disfavored_node,
                    worker.node,
                    placeholder,
                    replaces,
                )
            )
            self._lifecycle.changed(worker)


def _memory_mb(worker: Worker, cap_mb: int) -> int:
    staff, held = worker.staff, worker.predecessor
    if held and staff.spec.learn_memory and held.placeholder and held.version == staff.launch_version:
        # It must fit the room that its gang holds, whatever has been learnt since.
        return min(max(held.memory_mb, worker.enlarged_mb), cap_mb)
    return next_memory_mb(worker, cap_mb)


def _launch_of(staff: Staff) -> Launch:
    spec = staff.launch_spec
    return Launch(
        staff.name,
        spec.command,
        {**spec.env, "AUTOSCALER_PROPERTIES": json.dumps(spec.properties)},
        spec.cwd,
        spec.cores,
        spec.heap_fraction,
        spec.grace,
        staff.set_point,
        constraints=(staff.spec if spec.per_node else spec).constraints,
        needs_port=spec.health in ("tcp", "http"),
        shipments=spec.shipments(),
        image=spec.image,
        resources=spec.resources,
    )

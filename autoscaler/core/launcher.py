"""Asks for a container for each worker that has none."""

from __future__ import annotations

import json

from autoscaler.core.cluster import Cluster
from autoscaler.core.journal import Journal
from autoscaler.core.ledger import Container, Gang, Ledger, Staff, StopReason, Worker, WorkerState
from autoscaler.core.lifecycle import Lifecycle, next_memory_mb
from autoscaler.core.resources import ContainerRequest, Launch
from autoscaler.core.sizing_requests import take_missized, unreviewed_lessons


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
            launch, cap_mb = _launch_of(staff), self._cluster.cap_mb(staff.launch_spec)
            for worker in staff.lowest_first(WorkerState.STOPPED):
                own_cap_mb = self._cluster.worker_cap_mb(staff.launch_spec, worker.node) if worker.node else cap_mb
                self._launch(worker, launch, _memory_mb(worker, own_cap_mb))

    def _launch(self, worker: Worker, launch: Launch, memory_mb: int) -> None:
        staff, spec = worker.staff, worker.staff.launch_spec
        self._ledger.last_container_id += 1
        container = worker.container = Container(
            self._ledger.last_container_id,
            memory_mb,
            self._journal.now,
            version=staff.launch_version,
            placeholder=staff.gang == Gang.RESERVING,
            health_source=spec.health,
            health_path=spec.health_path if spec.health == "http" else "",
            constraints=launch.constraints,
        )
        self._ledger.owners[container.id] = worker
        if not container.placeholder:
            worker.last_container_id = container.id
            container.attempt = worker.attempt = worker.attempt + 1
        held = worker.predecessor
        self._journal.effects.requests.append(
            ContainerRequest(
                container.id,
                launch,
                worker.index,
                container.attempt,
                container.memory_mb,
                worker.disfavored_node,
                node=worker.node,
                placeholder=container.placeholder,
                replaces=held.id if held and held.placeholder and not held.stop_reason else 0,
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

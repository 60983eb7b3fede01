"""Every change that a worker goes through, from its hiring to its last exit."""

from __future__ import annotations

import json
from random import Random
from typing import Any

from autoscaler.core import exits
from autoscaler.core.avoidance import AVOID_SECONDS, NodeAvoidance
from autoscaler.core.cluster import Cluster
from autoscaler.core.events import EventKind
from autoscaler.core.exits import Cause, Verdict
from autoscaler.core.journal import Journal
from autoscaler.core.ledger import Container, Ledger, Staff, StopReason, Worker, WorkerState
from autoscaler.core.resources import ContainerExit, ContainerReport, ContainerRequest, ContainerState, Launch
from autoscaler.core.timers import Timers
from autoscaler.core.units import format_duration, format_size


def deadline(worker: Worker) -> float | None:
    """Derived from the ledger, so that a restart needs no stored timers."""
    container, spec = worker.container, worker.staff.spec
    if container is None:
        return worker.retry_at
    if container.stop_reason:
        return None
    if container.drain_until is not None:
        return container.drain_until
    if container.launched_at is None:
        return container.requested_at + spec.allocation_timeout if spec.allocation_timeout else None
    if container.became_ready:
        return None
    too_late = (container.resumed_at or container.launched_at) + spec.start_timeout
    ready_at = _ready_at(container, worker.staff)
    return too_late if ready_at is None else min(ready_at, too_late)


def counts_as_healthy(container: Container, staff: Staff) -> bool:
    return container.healthy if container.healthy is not None else staff.spec.health == "running"


def _ready_at(container: Container, staff: Staff) -> float | None:
    healthy = counts_as_healthy(container, staff)
    return container.running_at + staff.spec.ready_after if healthy and container.running_at is not None else None


def next_memory_mb(worker: Worker, cap_mb: int) -> int:
    return min(max(worker.enlarged_mb, worker.staff.spec.initial_mb(cap_mb)), cap_mb)


class Lifecycle:
    def __init__(self, ledger: Ledger, cluster: Cluster, journal: Journal, random: Random) -> None:
        self._ledger = ledger
        self._cluster = cluster
        self._journal = journal
        self._random = random
        self.avoidance = NodeAvoidance()
        self.timers: Timers[Worker] = Timers()
        self.unplanned: dict[Staff, None] = {}
        """The profiles whose staffing may have fallen out of step."""
        self.replacing = True
        """False once the pool is stopping or halted."""

    def hire(self, worker: Worker) -> None:
        worker.hired = True
        worker.enlarged_mb = 0
        worker.last_exit = ""
        self.reset(worker)

    def reset(self, worker: Worker) -> None:
        worker.clear_history()
        self._changed(worker)

    def launch_stopped(self, staff: Staff) -> None:
        if not staff.counts[WorkerState.STOPPED]:
            return
        spec = staff.spec
        env = {**spec.env, "AUTOSCALER_PROPERTIES": json.dumps(spec.properties)}
        launch = Launch(
            staff.name,
            spec.command,
            env,
            spec.cwd,
            spec.cores,
            spec.heap_fraction,
            spec.grace,
            staff.set_point,
        )
        cap_mb = self._cluster.cap_mb(spec)
        for worker in staff.lowest_first(WorkerState.STOPPED):
            self._launch(worker, launch, next_memory_mb(worker, cap_mb))

    def _launch(self, worker: Worker, launch: Launch, memory_mb: int) -> None:
        self._ledger.last_container_id += 1
        container = worker.container = Container(self._ledger.last_container_id, memory_mb, self._journal.now)
        self._ledger.owners[container.id] = worker
        worker.last_container_id = container.id
        worker.attempt += 1
        self._journal.effects.requests.append(
            ContainerRequest(container.id, launch, worker.index, worker.attempt, memory_mb, worker.disfavored_node)
        )
        self._changed(worker)

    def dismiss(self, worker: Worker) -> None:
        worker.hired = False
        worker.retry_at = None
        container, drain_timeout = worker.container, worker.staff.spec.drain_timeout
        granted = container is not None and container.launched_at is not None
        if container and granted and container.busy and drain_timeout and not container.stop_reason:
            container.drain_until = self._journal.now + drain_timeout
            self._announce(EventKind.DRAINING, worker, f"has {format_duration(drain_timeout)} to finish its work")
        else:
            self.stop(worker, StopReason.SCALED_DOWN)
        self._changed(worker)

    def stop(self, worker: Worker, reason: StopReason) -> None:
        container = worker.container
        if container is None or container.stop_reason:
            return
        container.stop_reason = reason
        self._journal.effects.releases.append(container.id)
        if container.launched_at is not None:
            self._announce(EventKind.STOPPING, worker, f"is being stopped: {reason.replace('_', ' ')}")
        self._changed(worker)

    def report(self, worker: Worker, container: Container, healthy: bool | None, busy: bool | None) -> None:
        if healthy is not None:
            container.healthy = healthy
        if busy is not None:
            container.busy = busy
        if container.drain_until is not None and not container.busy:
            self.stop(worker, StopReason.SCALED_DOWN)
        self._check_ready(worker, container)
        self._changed(worker)

    def resume(self, worker: Worker, container: Container) -> None:
        """Nobody could see it start or hear it report, so the time that it has had must not count against it."""
        if container.launched_at is not None and not container.became_ready and not container.stop_reason:
            container.resumed_at = self._journal.now
            self._changed(worker)

    def deadline_passed(self, worker: Worker) -> None:
        container = worker.container
        if container is None:
            worker.retry_at = None
        elif container.drain_until is not None:
            self.stop(worker, StopReason.SCALED_DOWN)
        elif container.launched_at is None:
            self.stop(worker, StopReason.ALLOCATION_TIMEOUT)
        elif not self._check_ready(worker, container):
            self.stop(worker, StopReason.START_TIMEOUT)
        self._changed(worker)

    def progressed(self, worker: Worker, container: Container, report: ContainerReport) -> None:
        """Takes a report that the container has not ended."""
        if report.state < container.state:
            return
        container.waiting_for = report.waiting_for
        if report.state is container.state:
            return
        self._advance(worker, container, report, started=report.state is ContainerState.RUNNING)
        if report.state is ContainerState.RUNNING:
            self.avoidance.record_running(worker.staff.name, container.node)
            self._check_ready(worker, container)
        self._changed(worker)

    def _advance(self, worker: Worker, container: Container, report: ContainerReport, *, started: bool) -> None:
        container.state = report.state
        container.node = report.node or container.node
        container.memory_mb = report.memory_mb or container.memory_mb
        container.native_id = report.native_id or container.native_id
        if container.launched_at is None and (container.node or report.state is not ContainerState.ENDED):
            container.launched_at = self._journal.now
        if started and container.running_at is None:
            container.running_at = self._journal.now
            size = format_size(container.memory_mb)
            self._announce(EventKind.STARTED, worker, f"started with {size} (attempt {worker.attempt})")

    def _check_ready(self, worker: Worker, container: Container) -> bool:
        ready_at = _ready_at(container, worker.staff)
        if not container.became_ready and ready_at is not None and ready_at <= self._journal.now:
            container.became_ready = True
            if worker.staff.spec.ready_after or worker.staff.spec.health != "running":
                self._announce(EventKind.READY, worker, "is ready")
        return container.became_ready

    def ended(self, worker: Worker, container: Container, report: ContainerReport, exit: ContainerExit) -> Cause:
        staff = worker.staff
        # A short-lived container's start may never have been reported.
        self._advance(worker, container, report, started=bool(report.native_id))
        cause = exits.classify(exit, container.stop_reason, staff.spec)
        worker.last_exit = exits.describe(cause, exit, container, staff.spec)
        cap_mb = self._cluster.cap_mb(staff.spec)
        if cause is Cause.OUT_OF_MEMORY and container.memory_mb >= cap_mb:
            worker.last_exit += ", which is its cap; " + self._cap_advice(staff)

        sequel, replacement_mb = "", None
        if worker.hired:
            verdict = exits.judge(cause, worker, container, cap_mb, self._journal.now, self._random)
            self._carry_out(verdict, worker, container, exit)
            final = verdict.done or verdict.gives_up or cause in (Cause.STOPPED, Cause.APPLICATION_ENDED)
            if self.replacing and not final:
                replacement_mb = next_memory_mb(worker, cap_mb)
                staff.replacements[cause.value] = staff.replacements.get(cause, 0) + 1
                sequel = "; replacing it" + (f" with {format_size(replacement_mb)}" if verdict.enlarged_mb else "")
                sequel += f" in {format_duration(verdict.delay)}" if verdict.delay else ""
        if exit.peak_mb > staff.peak_mb or replacement_mb:
            staff.peak_mb = max(staff.peak_mb, exit.peak_mb)
            self._journal.effects.changed_staff[staff] = None

        self._announce(
            EventKind.EXITED,
            worker,
            worker.last_exit + sequel,
            cause=cause.value,
            exit_status=int(exit.status),
            peak_mb=exit.peak_mb or None,
            next_memory_mb=replacement_mb,
        )
        if worker.failure:
            self._announce(EventKind.FAILED, worker, _failed_phrase(worker), cause=cause.value)
        worker.container = None
        del self._ledger.owners[container.id]
        self._changed(worker)
        return cause

    def _cap_advice(self, staff: Staff) -> str:
        cluster_limits = 0 < self._cluster.largest_container_mb <= staff.spec.max_memory
        return "no node has more" if cluster_limits else "raise max_memory"

    def _carry_out(self, verdict: Verdict, worker: Worker, container: Container, exit: ContainerExit) -> None:
        worker.done = verdict.done
        worker.enlarged_mb = max(worker.enlarged_mb, verdict.enlarged_mb)
        worker.quick_exits = verdict.quick_exits
        worker.failure_times = verdict.failure_times
        worker.failures += verdict.failure
        worker.retry_at = self._journal.now + verdict.delay if verdict.delay else None
        worker.disfavored_node = container.node if verdict.failure else ""
        if verdict.gives_up:
            tail = exit.stderr_tail.rstrip()
            worker.failure = f"{worker.name} {_failed_phrase(worker)}"
            worker.failure += f"\nThe end of its stderr:\n{tail}" if tail else ""
        if verdict.done:
            self.avoidance.record_running(worker.staff.name, container.node)
            self.avoidance.record_completed(container.node)
        elif verdict.failure and container.node:
            self._blame_node(worker, container.node)

    def _blame_node(self, worker: Worker, node: str) -> None:
        if self.avoidance.record_failure(worker.staff.name, worker.name, node, self._journal.now):
            message = f"node {node} is avoided for {format_duration(AVOID_SECONDS)}: workers keep failing on it"
            self._journal.announce(EventKind.NODE_AVOIDED, message, node=node)

    def _changed(self, worker: Worker) -> None:
        self.index(worker)
        self._journal.effects.changed_workers[worker] = None

    def index(self, worker: Worker) -> None:
        """Brings everything that derives from the worker up to date."""
        worker.staff.recount(worker)
        self.timers.set(worker, deadline(worker))
        if worker.container is None:
            self.unplanned[worker.staff] = None

    def _announce(self, kind: EventKind, worker: Worker, predicate: str, **details: Any) -> None:
        name, container = worker.name, worker.container
        assert container is not None
        self._journal.announce(
            kind,
            f"{name} {predicate}",
            profile=worker.staff.name,
            worker=name,
            attempt=worker.attempt,
            node=container.node or None,
            memory_mb=container.memory_mb,
            **details,
        )


def _failed_phrase(worker: Worker) -> str:
    times = "once" if worker.failures == 1 else f"{worker.failures} times"
    return f"has failed {times} and will not be retried: it {worker.last_exit}"

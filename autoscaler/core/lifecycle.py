"""Every change that a worker goes through, from its hiring to its last exit."""

from __future__ import annotations

from itertools import islice
from random import Random
from typing import Any

from autoscaler.core import exits
from autoscaler.core.avoidance import AVOID_SECONDS, NodeAvoidance
from autoscaler.core.cluster import Cluster
from autoscaler.core.events import EventKind
from autoscaler.core.exits import Cause, Verdict
from autoscaler.core.health import deadline, ready_at, replacements_allowed
from autoscaler.core.journal import Journal, Probe
from autoscaler.core.ledger import Container, Ledger, Rollout, Staff, StopReason, Worker
from autoscaler.core.resources import ContainerExit, ContainerReport, ContainerState
from autoscaler.core.timers import Timers
from autoscaler.core.units import format_duration, format_size


def next_memory_mb(worker: Worker, cap_mb: int) -> int:
    return min(max(worker.enlarged_mb, worker.staff.launch_spec.initial_mb(cap_mb)), cap_mb)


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
        self.unplaced: dict[tuple[Staff, str], None] = {}
        """Likewise, for per-node profiles, the nodes."""
        self.landed: dict[int, None] = {}
        """Containers whose node may no longer suit them."""
        self.replacing = True
        """False once the pool is stopping or halted."""

    def restore(self, worker: Worker) -> None:
        """Takes a stored worker. What its health was before the restart says nothing of what it is."""
        for container in worker.containers:
            container.healthy, container.unhealthy_since, container.overdue = None, None, False
            self._ledger.owners[container.id] = worker
            if container.node:
                self._ledger.on_node.setdefault(container.node, {})[container.id] = worker
            self._start_probe(worker, container)
        self.index(worker)

    def hire(self, worker: Worker, node: str = "") -> None:
        worker.hired, worker.node = True, node
        worker.enlarged_mb = 0
        worker.last_exit = ""
        self.reset(worker)

    def reset(self, worker: Worker) -> None:
        worker.clear_history()
        self.changed(worker)

    def fail(self, worker: Worker, failure: str, last_exit: str) -> None:
        worker.failure, worker.last_exit, worker.retry_at = failure, last_exit, None
        self.changed(worker)

    def set_aside(self, worker: Worker) -> None:
        """Lets the worker have a new container beside its present one."""
        worker.predecessor, worker.container = worker.container, None
        self.changed(worker)

    def keep_predecessor(self, worker: Worker) -> None:
        self.stop(worker, worker.container, StopReason.UPDATED)
        worker.predecessor, worker.container = worker.container, worker.predecessor
        if worker.container:
            worker.last_container_id = worker.container.id
        worker.failure, worker.retry_at = "", None
        self.changed(worker)

    def dismiss(self, worker: Worker, reason: StopReason = StopReason.SCALED_DOWN) -> None:
        if worker.predecessor and worker.predecessor.busy and not worker.predecessor.stop_reason:
            self.keep_predecessor(worker)  # It is the one with work to finish.
        worker.hired = False
        worker.retry_at = None
        self.stop(worker, worker.predecessor, reason)
        container, drain_timeout = worker.container, worker.staff.spec.drain_timeout
        granted = container is not None and container.launched_at is not None
        if container and granted and container.busy and drain_timeout and not container.stop_reason:
            container.drain_until = self._journal.now + drain_timeout
            predicate = f"has {format_duration(drain_timeout)} to finish its work"
            self._announce(EventKind.DRAINING, worker, container, predicate)
        else:
            self.stop(worker, container, reason)
        self.changed(worker)

    def stop(self, worker: Worker, container: Container | None, reason: StopReason) -> None:
        if container is None or container.stop_reason:
            return
        container.stop_reason = reason
        self._journal.effects.releases.append(container.id)
        if container.launched_at is not None:
            self._announce(EventKind.STOPPING, worker, container, f"is being stopped: {reason.replace('_', ' ')}")
        self.changed(worker)

    def report(self, worker: Worker, container: Container, healthy: bool | None, busy: bool | None) -> None:
        if healthy is not None and healthy != container.healthy:
            container.healthy, container.overdue = healthy, False
            container.unhealthy_since = None if healthy else self._journal.now
            if container.became_ready and not healthy:
                self._announce(EventKind.UNHEALTHY, worker, container, "is unhealthy")
        if busy is not None:
            container.busy = busy
        if container.drain_until is not None and not container.busy:
            self.stop(worker, container, StopReason.SCALED_DOWN)
        self._check_ready(worker, container)
        self.changed(worker)

    def replace_unhealthy(self, staff: Staff) -> None:
        # A per-node worker on a paused node could get no replacement.
        replaceable = (worker for worker in staff.overdue if worker.node not in self._cluster.paused)
        for worker in list(islice(replaceable, replacements_allowed(staff))):
            worker.healing = True
            self.stop(worker, worker.container, StopReason.UNHEALTHY)

    def resume(self, worker: Worker, container: Container) -> None:
        """Nobody could see it start or hear it report, so the time that it has had must not count against it."""
        if container.launched_at is not None and not container.became_ready and not container.stop_reason:
            container.resumed_at = self._journal.now
            self.changed(worker)

    def deadline_passed(self, worker: Worker) -> None:
        container = worker.container
        if container is None:
            worker.retry_at = None
        elif container.drain_until is not None:
            self.stop(worker, container, StopReason.SCALED_DOWN)
        elif container.launched_at is None:
            self.stop(worker, container, StopReason.ALLOCATION_TIMEOUT)
        elif container.became_ready:
            container.overdue = True
        elif not self._check_ready(worker, container):
            self.stop(worker, container, StopReason.START_TIMEOUT)
        self.changed(worker)

    def progressed(self, worker: Worker, container: Container, report: ContainerReport) -> None:
        """Takes a report that the container has not ended."""
        if report.state < container.state:
            return
        container.waiting_for = report.waiting_for
        if report.state is container.state:
            return
        self._advance(worker, container, report, started=report.state is ContainerState.RUNNING)
        self.landed[container.id] = None
        if report.state is ContainerState.RUNNING:
            self.avoidance.record_running(worker.staff.name, container.node)
            self._start_probe(worker, container)
            self._check_ready(worker, container)
        self.changed(worker)

    def _advance(self, worker: Worker, container: Container, report: ContainerReport, *, started: bool) -> None:
        container.state = report.state
        if report.node and not container.node:
            container.node = report.node
            self._ledger.on_node.setdefault(container.node, {})[container.id] = worker
        container.memory_mb = report.memory_mb or container.memory_mb
        container.native_id = report.native_id or container.native_id
        container.address = report.address or container.address
        if container.launched_at is None and (container.node or report.state is not ContainerState.ENDED):
            container.launched_at = self._journal.now
        if started and container.running_at is None:
            container.running_at = self._journal.now
            predicate = f"started with {format_size(container.memory_mb)} (attempt {container.attempt})"
            self._announce(EventKind.STARTED, worker, container, predicate)

    def _start_probe(self, worker: Worker, container: Container) -> None:
        if container.address and container.health_source in ("tcp", "http"):
            self._journal.effects.probes[container.id] = Probe(
                worker.name,
                container.attempt,
                container.address,
                container.health_path,
                worker.staff.spec.health_interval,
            )

    def _check_ready(self, worker: Worker, container: Container) -> bool:
        ready = ready_at(container, worker.staff)
        if not container.became_ready and ready is not None and ready <= self._journal.now:
            container.became_ready = True
            worker.healing = worker.healing and bool(container.stop_reason)
            if worker.staff.spec.ready_after or container.health_source != "running":
                self._announce(EventKind.READY, worker, container, "is ready")
        return container.became_ready

    def ended(self, worker: Worker, container: Container, report: ContainerReport, exit: ContainerExit) -> Cause:
        # A short-lived container's start may never have been reported.
        self._advance(worker, container, report, started=bool(report.native_id))
        cause = exits.classify(exit, container.stop_reason, worker.staff.spec)
        if not container.placeholder:
            self._record_exit(worker, container, exit, cause)
        elif container is worker.container and worker.hired and not container.stop_reason:
            # However a placeholder ends, it is not the worker's doing.
            verdict = exits.judge(Cause.LOST, worker, container, 0, self._journal.now, self._random)
            self._carry_out(verdict, worker, container, exit)
        self._strike_off(worker, container)
        return cause

    def _record_exit(self, worker: Worker, container: Container, exit: ContainerExit, cause: Cause) -> None:
        staff = worker.staff
        what = exits.describe(cause, exit, container, staff.spec)
        cap_mb = self._cluster.worker_cap_mb(staff.launch_spec, worker.node)
        if cause is Cause.OUT_OF_MEMORY and container.memory_mb >= cap_mb:
            what += ", which is its cap; " + self._cap_advice(staff, cap_mb)
        if cause is Cause.OUT_OF_MEMORY and worker.hired:
            # Also for an outgoing container, and at the cap: the next version may begin with less.
            worker.enlarged_mb = max(worker.enlarged_mb, exits.grown_mb(container, staff.spec, cap_mb))

        sequel, replacement_mb, gives_up = "", None, False
        # An outgoing container's replacement is already on its way.
        if container is worker.container:
            worker.last_exit = what
        if container is worker.container and worker.hired and not worker.failure:
            verdict = self._judge(worker, container, exit, cause, cap_mb)
            self._carry_out(verdict, worker, container, exit)
            gives_up = verdict.gives_up
            if self.replacing and not (verdict.done or gives_up or cause in (Cause.STOPPED, Cause.APPLICATION_ENDED)):
                replacement_mb = next_memory_mb(worker, cap_mb)
                staff.replacements[cause.value] = staff.replacements.get(cause, 0) + 1
                sequel = "; replacing it" + (f" with {format_size(replacement_mb)}" if verdict.enlarged_mb else "")
                sequel += f" in {format_duration(verdict.delay)}" if verdict.delay else ""
        if exit.peak_mb > staff.peak_mb or replacement_mb:
            staff.peak_mb = max(staff.peak_mb, exit.peak_mb)
            self.staff_changed(staff)

        self._announce(
            EventKind.EXITED,
            worker,
            container,
            what + sequel,
            cause=cause.value,
            exit_status=int(exit.status),
            peak_mb=exit.peak_mb or None,
            next_memory_mb=replacement_mb,
        )
        if gives_up:
            self._announce(EventKind.FAILED, worker, container, _failed_phrase(worker), cause=cause.value)
        if worker.done:
            self.stop(worker, worker.predecessor, StopReason.UPDATED)

    def _judge(self, worker: Worker, container: Container, exit: ContainerExit, cause: Cause, cap_mb: int) -> Verdict:
        """A failure of a version on trial is the rollout's, and that of one on its way out is nobody's."""
        staff = worker.staff
        verdict = exits.judge(cause, worker, container, cap_mb, self._journal.now, self._random)
        rolling = staff.rollout == Rollout.ROLLING
        if not verdict.failure or (container.version == staff.stable_version and not rolling):
            return verdict
        if rolling and container.version == staff.version and not staff.rollout_failure:
            staff.rollout_failure = f"{worker.name} {worker.last_exit}{_stderr_phrase(exit)}"
            self.staff_changed(staff)
        return Verdict(failure_times=worker.failure_times)

    def _strike_off(self, worker: Worker, container: Container) -> None:
        if container is worker.container:
            worker.container = None
        else:
            worker.predecessor = None
        del self._ledger.owners[container.id]
        if neighbours := self._ledger.on_node.get(container.node):
            del neighbours[container.id]
            if not neighbours:
                del self._ledger.on_node[container.node]
        if container.address:
            self._journal.effects.probes[container.id] = None
        self.changed(worker)

    def _cap_advice(self, staff: Staff, cap_mb: int) -> str:
        rounding = self._cluster.manager.increment_mb or 1
        cluster_limits = 0 < self._cluster.largest_container_mb <= staff.launch_spec.max_memory
        if cluster_limits or cap_mb + rounding <= staff.launch_spec.max_memory:
            return "no node has more"
        return "raise max_memory"

    def _carry_out(self, verdict: Verdict, worker: Worker, container: Container, exit: ContainerExit) -> None:
        worker.done = verdict.done
        worker.enlarged_mb = max(worker.enlarged_mb, verdict.enlarged_mb)
        worker.quick_exits = verdict.quick_exits
        worker.failure_times = verdict.failure_times
        worker.failures += verdict.failure
        worker.retry_at = self._journal.now + verdict.delay if verdict.delay else None
        worker.disfavored_node = container.node if verdict.failure else ""
        if verdict.gives_up:
            worker.failure = f"{worker.name} {_failed_phrase(worker)}{_stderr_phrase(exit)}"
        if verdict.done:
            self.avoidance.record_running(worker.staff.name, container.node)
            self.avoidance.record_completed(container.node)
        elif verdict.failure and container.node and not worker.node:
            self._blame_node(worker, container.node)

    def _blame_node(self, worker: Worker, node: str) -> None:
        if self.avoidance.record_failure(worker.staff.name, worker.name, node, self._journal.now):
            message = f"node {node} is avoided for {format_duration(AVOID_SECONDS)}: workers keep failing on it"
            self._journal.announce(EventKind.NODE_AVOIDED, message, node=node)

    def staff_changed(self, staff: Staff) -> None:
        self._journal.effects.changed_staff[staff] = None
        self.unplanned[staff] = None

    def changed(self, worker: Worker) -> None:
        self.index(worker)
        self._journal.effects.changed_workers[worker] = None

    def reindex(self, staff: Staff) -> None:
        for worker in staff.workers:
            self.index(worker)

    def index(self, worker: Worker) -> None:
        """Brings everything that derives from the worker up to date."""
        worker.staff.recount(worker)
        self.timers.set(worker, deadline(worker))
        self.unplanned[worker.staff] = None
        if worker.node and worker.container is None:
            self.unplaced[worker.staff, worker.node] = None

    def _announce(self, kind: EventKind, worker: Worker, container: Container, predicate: str, **details: Any) -> None:
        if container.placeholder:
            return  # Its gang speaks for it.
        name = worker.name
        self._journal.announce(
            kind,
            f"{name} {predicate}",
            profile=worker.staff.name,
            worker=name,
            attempt=container.attempt,
            node=container.node or None,
            memory_mb=container.memory_mb,
            **details,
        )


def _stderr_phrase(exit: ContainerExit) -> str:
    tail = exit.stderr_tail.rstrip()
    return f"\nThe end of its stderr:\n{tail}" if tail else ""


def _failed_phrase(worker: Worker) -> str:
    times = "once" if worker.failures == 1 else f"{worker.failures} times"
    return f"has failed {times} and will not be retried: it {worker.last_exit}"

"""Records a container's end, and carries out what the exit table says of its worker."""

from __future__ import annotations

from random import Random

from autoscaler.config.units import format_duration, format_size
from autoscaler.core.memory.learning import Ending, learn, size_after_oom_mb
from autoscaler.core.memory.sizing_requests import may_shrink
from autoscaler.core.policy import exits
from autoscaler.core.policy.avoidance import AVOID_SECONDS
from autoscaler.core.policy.exits import Cause, Verdict
from autoscaler.core.reconcile.lifecycle import Lifecycle, next_memory_mb
from autoscaler.core.state.cluster import Cluster
from autoscaler.core.state.effects import Journal
from autoscaler.core.state.ledger import Container, Ledger, Rollout, Staff, StopReason, Worker
from autoscaler.model.events import EventKind
from autoscaler.model.protocol import ContainerExit, ContainerReport


class ExitHandler:
    def __init__(
        self, ledger: Ledger, cluster: Cluster, journal: Journal, lifecycle: Lifecycle, random: Random
    ) -> None:
        self._ledger = ledger
        self._cluster = cluster
        self._journal = journal
        self._lifecycle = lifecycle
        self._random = random

    def ended(self, worker: Worker, container: Container, report: ContainerReport, exit: ContainerExit) -> Cause:
        # A short-lived container's start may never have been reported. One that we stopped may never have started.
        started = bool(report.native_id) and not container.stop_reason
        self._lifecycle.advance(worker, container, report, started=started)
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
        if staff.spec.learn_memory:
            self._learn(worker, container, exit, cause, cap_mb)
        if cause is Cause.OUT_OF_MEMORY and worker.hired:
            # Also for an outgoing container, and at the cap: the next version may begin with less.
            worker.enlarged_mb = max(worker.enlarged_mb, exits.grown_mb(container, staff.spec, cap_mb))

        sequel, replacement_mb, gives_up = "", None, False
        # An outgoing container's replacement is already on its way, and a withdrawn request leaves no mark.
        counts = container is worker.container and container.stop_reason is not StopReason.RESIZED
        if counts:
            worker.last_exit = what
        if counts and worker.hired and not worker.failure:
            verdict = self._judge(worker, container, exit, cause, cap_mb)
            self._carry_out(verdict, worker, container, exit)
            gives_up = verdict.gives_up
            if self._lifecycle.replacing and not (
                verdict.done or gives_up or cause in (Cause.STOPPED, Cause.APPLICATION_ENDED)
            ):
                replacement_mb = next_memory_mb(worker, cap_mb)
                staff.replacements[cause.value] = staff.replacements.get(cause, 0) + 1
                sequel = "; replacing it" + (f" with {format_size(replacement_mb)}" if verdict.enlarged_mb else "")
                sequel += f" in {format_duration(verdict.delay)}" if verdict.delay else ""
        if exit.peak_mb > staff.peak_mb or replacement_mb:
            staff.peak_mb = max(staff.peak_mb, exit.peak_mb)
            self._lifecycle.staff_changed(staff)

        self._lifecycle.announce(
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
            self._lifecycle.announce(EventKind.FAILED, worker, container, _failed_phrase(worker), cause=cause.value)
        if worker.done:
            self._lifecycle.stop(worker, worker.predecessor, StopReason.UPDATED)

    def _learn(self, worker: Worker, container: Container, exit: ContainerExit, cause: Cause, cap_mb: int) -> None:
        staff = worker.staff
        if container.launched_at is not None or cause in (Cause.COMPLETED, Cause.OUT_OF_MEMORY):
            seconds = max(self._journal.now - (container.launched_at or self._journal.now), 0)
            ending = Ending(cause, exit.peak_mb, seconds, exits.grown_mb(container, staff.spec, cap_mb))
            if learn(worker, container, ending, cap_mb, self._cluster.manager.increment_mb):
                self._lifecycle.staff_changed(staff)
        if container is not worker.container or not worker.hired:
            return
        if cause is Cause.COMPLETED:
            worker.enlarged_mb = 0
        elif cause is Cause.OUT_OF_MEMORY:
            worker.enlarged_mb = max(worker.enlarged_mb, size_after_oom_mb(staff, container.memory_mb, cap_mb))
        elif container.version == staff.launch_version and not (
            container.stop_reason is StopReason.RESIZED and may_shrink(worker)
        ):
            # Work that is repeated gets no less than it had, whatever is learnt meanwhile.
            worker.enlarged_mb = max(worker.enlarged_mb, container.memory_mb)

    def _judge(self, worker: Worker, container: Container, exit: ContainerExit, cause: Cause, cap_mb: int) -> Verdict:
        """A failure of a version on trial is the rollout's, and that of one on its way out is nobody's."""
        staff = worker.staff
        verdict = exits.judge(cause, worker, container, cap_mb, self._journal.now, self._random)
        rolling = staff.rollout == Rollout.ROLLING
        if not verdict.failure or (container.version == staff.stable_version and not rolling):
            return verdict
        if rolling and container.version == staff.version and not staff.rollout_failure:
            staff.rollout_failure = f"{worker.name} {worker.last_exit}{_stderr_phrase(exit)}"
            self._lifecycle.staff_changed(staff)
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
        self._lifecycle.changed(worker)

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
            self._lifecycle.avoidance.record_running(worker.staff.name, container.node)
            self._lifecycle.avoidance.record_completed(container.node)
        elif verdict.failure and container.node and not worker.node:
            self._blame_node(worker, container.node)

    def _blame_node(self, worker: Worker, node: str) -> None:
        if self._lifecycle.avoidance.record_failure(worker.staff.name, worker.name, node, self._journal.now):
            message = f"node {node} is avoided for {format_duration(AVOID_SECONDS)}: workers keep failing on it"
            self._journal.announce(EventKind.NODE_AVOIDED, message, node=node)


def _stderr_phrase(exit: ContainerExit) -> str:
    tail = exit.stderr_tail.rstrip()
    return f"\nThe end of its stderr:\n{tail}" if tail else ""


def _failed_phrase(worker: Worker) -> str:
    times = "once" if worker.failures == 1 else f"{worker.failures} times"
    return f"has failed {times} and will not be retried: it {worker.last_exit}"

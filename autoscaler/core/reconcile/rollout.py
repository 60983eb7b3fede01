"""Rolling updates. Each step is worked out afresh from the ledger, so a restart can come between any two."""

from __future__ import annotations

import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice

from autoscaler.config.profile import Spec
from autoscaler.core.reconcile.lifecycle import Lifecycle
from autoscaler.core.state.cluster import Cluster
from autoscaler.core.state.effects import Journal
from autoscaler.core.state.ledger import Container, Ledger, Rollout, Staff, StopReason, Worker, WorkerState
from autoscaler.model.events import EventKind

# What a running container cannot take on. Any other setting applies at once, and restarts nothing.
_LAUNCH_KEYS = (
    "command",
    "env",
    "cwd",
    "image",
    "files",
    "archives",
    "properties",
    "memory",
    "cores",
    "resources",
    "heap_fraction",
    "health",
    "health_path",
)


def bounds(spec: Spec, workers: int) -> tuple[int, int]:
    """The fewest that stay healthy, and the most that exist. The fractions are exact: 25 x 0.28 is 7."""
    fewest = math.ceil(workers * Fraction(str(spec.min_healthy)))
    most = math.floor(workers * (1 + Fraction(str(spec.max_surge))))
    return fewest, max(most, fewest + 1)


def fewest_once_succeeded(staff: Staff, workers: int) -> int:
    """The minimum for stopping a container whose successor serves. No wait would bring failed workers back."""
    return bounds(staff.spec, workers - staff.counts[WorkerState.FAILED])[0]


def is_succeeded(worker: Worker, container: Container) -> bool:
    return container is worker.predecessor and worker.container is not None and worker.container.serves


def _runs_alike(one: Spec, other: Spec) -> bool:
    keys = _LAUNCH_KEYS if one.per_node else (*_LAUNCH_KEYS, "constraints")
    return all(getattr(one, key) == getattr(other, key) for key in keys)


def frozen_workers(staff: Staff, ledger: Ledger, cluster: Cluster) -> dict[Worker, None]:
    """Outdated workers on paused nodes. A rollout leaves them alone, and out of its counts."""
    on_paused = (worker for node in cluster.paused for worker in ledger.on_node.get(node, {}).values())
    return dict.fromkeys(
        worker
        for worker in on_paused
        if worker in staff.outdated
        and (not worker.predecessor or worker.predecessor.stop_reason)
        and worker.container
        and worker.container.node in cluster.paused
    )


def head_counts(staff: Staff, frozen: dict[Worker, None]) -> tuple[int, int]:
    """The workers that a rollout is about, and how many healthy containers they have."""
    workers = staff.headcount - staff.counts[WorkerState.DONE] - len(frozen)
    healthy = staff.ready - staff.counts[WorkerState.DONE]
    healthy += sum(worker.predecessor.serves for worker in staff.doubled if worker.predecessor)
    return workers, healthy - sum(worker.container.serves for worker in frozen if worker.container)


class Rollouts:
    def __init__(self, ledger: Ledger, cluster: Cluster, journal: Journal, lifecycle: Lifecycle) -> None:
        self._ledger = ledger
        self._cluster = cluster
        self._journal = journal
        self._lifecycle = lifecycle

    def update(self, staff: Staff, spec: Spec) -> str:
        """Takes new settings, which supersede any that are on their way. Returns what follows, in words."""
        earlier, staff.spec = staff.spec, spec
        if staff.rollout == Rollout.ROLLED_BACK:
            staff.rollout = Rollout.NONE
        if _runs_alike(spec, earlier):
            if self.resume(staff):
                return f"the rollout of version {staff.version} goes on"
            return "nothing has changed" if spec == earlier else "has new settings, which need no restart"
        staff.rollout_failure = ""
        if staff.stable_spec and _runs_alike(spec, staff.stable_spec):
            self._roll_back(staff)
            return f"going back to version {staff.version}"
        staff.stable_spec = staff.stable_spec or earlier
        staff.version = staff.last_version = staff.last_version + 1
        staff.rollout = Rollout.ROLLING
        return f"rolling out version {staff.version}"

    def resume(self, staff: Staff) -> bool:
        if staff.rollout != Rollout.PAUSED:
            return False
        staff.rollout, staff.rollout_failure = Rollout.ROLLING, ""
        self._lifecycle.staff_changed(staff)
        return True

    def advance(self, staff: Staff) -> None:
        if staff.rollout == Rollout.ROLLING and staff.rollout_failure:
            self._give_up(staff)
        for worker in list(staff.doubled):
            self._fall_back(worker)
        staff.replacing_old = False
        if staff.rollout == Rollout.PAUSED:
            return
        frozen: dict[Worker, None] = {}
        if staff.outdated or staff.doubled:
            frozen = frozen_workers(staff, self._ledger, self._cluster)
            self._replace(staff, frozen)
        staff.replacing_old = len(staff.old) > len(frozen)
        if not staff.replacing_old:
            self._conclude(staff, frozen)

    def _give_up(self, staff: Staff) -> None:
        verb = "is paused"
        if staff.spec.on_update_failure == "rollback" and staff.stable_spec:
            verb, staff.spec = "is rolled back", staff.stable_spec
        message = f"{staff.name}: the rollout of version {staff.version} {verb}, since {staff.rollout_failure}"
        staff.rollout, staff.rollout_failure = Rollout.PAUSED, message
        if staff.spec is staff.stable_spec:
            self._roll_back(staff)
            self._lifecycle.reindex(staff)
        self._announce(staff, EventKind.FAILED, message.partition("\n")[0])

    def _roll_back(self, staff: Staff) -> None:
        staff.version, staff.stable_spec, staff.rollout = staff.stable_version, None, Rollout.ROLLING_BACK

    def _fall_back(self, worker: Worker) -> None:
        """An outgoing container that is what the worker would be given anyway simply stays."""
        old, staff = worker.predecessor, worker.staff
        if old and not old.stop_reason:
            abandoned = staff.rollout == Rollout.PAUSED and worker.container is None
            if abandoned or old.version == staff.version:
                self._lifecycle.keep_predecessor(worker)
        elif old and old.version == staff.launch_version and worker.state is WorkerState.STOPPED:
            # Too late to keep it, but only a new version may run beside it, so the worker waits for its end.
            self._lifecycle.keep_predecessor(worker)

    def _replace(self, staff: Staff, frozen: dict[Worker, None]) -> None:
        stop = self._lifecycle.stop
        for worker in [each for each in staff.ailing if each not in frozen]:
            stop(worker, worker.container, StopReason.UPDATED)
        for worker in list(staff.doubled):
            if worker.predecessor and worker.predecessor.ails:
                stop(worker, worker.predecessor, StopReason.UPDATED)

        workers, healthy = head_counts(staff, frozen)
        fewest, most = bounds(staff.spec, workers)
        fewest_succeeded = fewest_once_succeeded(staff, workers)
        chosen = []
        for worker, container in _old_containers(staff, frozen):
            # One of unknown health costs nothing to stop, but only if the minimum is known to hold without it.
            healthy -= container.serves
            if healthy < (fewest_succeeded if is_succeeded(worker, container) else fewest):
                break
            chosen.append((worker, container))
        for worker, container in chosen:
            stop(worker, container, StopReason.UPDATED)

        self._trim_surge(staff, most - workers)
        single = (worker for worker in staff.outdated if not worker.predecessor and worker not in frozen)
        for worker in list(islice(single, max(0, most - workers - len(staff.doubled)))):
            self._lifecycle.set_aside(worker)

    def _trim_surge(self, staff: Staff, allowed: int) -> None:
        """The allowance shrinks with the set point. Successors that do not serve yet make way."""
        surging = [each for each in staff.doubled if not any(held.stop_reason for held in each.containers)]
        unproven = [worker for worker in reversed(surging) if not worker.container or worker.container.ails]
        for worker in unproven[: max(0, len(surging) - allowed)]:
            self._lifecycle.keep_predecessor(worker)

    def _conclude(self, staff: Staff, frozen: dict[Worker, None]) -> None:
        if staff.rollout == Rollout.ROLLING_BACK:
            staff.rollout = Rollout.ROLLED_BACK if staff.rollout_failure else Rollout.NONE
        elif staff.rollout == Rollout.ROLLING and _has_proved_itself(staff, frozen):
            staff.rollout, staff.stable_version, staff.stable_spec = Rollout.NONE, staff.version, None
        else:
            return
        self._announce(staff, EventKind.UPDATED, f"{staff.name}: is at version {staff.version}")

    def _announce(self, staff: Staff, kind: EventKind, message: str) -> None:
        self._lifecycle.staff_changed(staff)
        self._journal.announce(kind, message, profile=staff.name)


def _has_proved_itself(staff: Staff, frozen: dict[Worker, None]) -> bool:
    workers, healthy = head_counts(staff, frozen)
    return healthy + staff.counts[WorkerState.FAILED] >= workers


def _old_containers(staff: Staff, frozen: dict[Worker, None]) -> Iterator[tuple[Worker, Container]]:
    """In the order in which to stop them: first those whose successors already serve, since that frees the surge."""
    for worker in sorted(staff.doubled, key=lambda each: not (each.container and each.container.serves)):
        if worker.predecessor and not worker.predecessor.stop_reason:
            yield worker, worker.predecessor
    for worker in staff.outdated:
        if worker.container and worker not in frozen:
            yield worker, worker.container

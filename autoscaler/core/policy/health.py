"""What a container's health is, and the next time at which a worker needs attention. Both derive from the ledger."""

from __future__ import annotations

from autoscaler.core.state.ledger import Container, ProfileState, Worker


def ready_at(container: Container, profile: ProfileState) -> float | None:
    if container.health and container.running_at is not None:
        return container.running_at + profile.spec.ready_after
    return None


def deadline(worker: Worker) -> float | None:
    """Derived, so that a restart needs no stored timers."""
    container, spec = worker.container, worker.profile.spec
    if container is None:
        return worker.retry_at
    if container.stop_reason or container.placeholder:
        return None
    if container.drain_until is not None:
        return container.drain_until
    if container.launched_at is None:
        return container.requested_at + spec.allocation_timeout if spec.allocation_timeout else None
    if container.became_ready:
        since = container.unhealthy_since
        return None if since is None or container.overdue else since + spec.unhealthy_timeout
    too_late = (container.resumed_at or container.launched_at) + spec.start_timeout
    ready = ready_at(container, worker.profile)
    return too_late if ready is None else min(ready, too_late)


def replacements_allowed(profile: ProfileState) -> int:
    """How many more unhealthy workers may be stopped now. If all are ill, the fault is seldom their own."""
    return max(0, max(1, profile.headcount // 5) - len(profile.healing))

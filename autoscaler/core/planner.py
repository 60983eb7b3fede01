"""The planner: compares a profile's set point with its hired workers, including those that await a container."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, count, islice, takewhile

from autoscaler.core.state.ledger import HIRED_STATES, ProfileState, Worker, WorkerState
from autoscaler.model.protocol import value_type


@value_type
class StaffingDelta:
    """The indexes of the workers to hire and to dismiss."""

    hire: Sequence[int] = ()
    dismiss: Sequence[int] = ()


def plan(profile: ProfileState) -> StaffingDelta:
    """Returns the change that brings the profile to its set point. It does not change the ledger."""
    shortfall = profile.set_point - profile.headcount
    if shortfall < 0:
        return StaffingDelta(dismiss=[worker.index for worker in islice(_least_useful_first(profile), -shortfall)])

    vacant = (worker.index for worker in profile.lowest_first(WorkerState.VACANT))
    free = islice(chain(vacant, count(len(profile.workers))), shortfall)
    if profile.spec.indexed:
        # A shard must have its own index, so it waits while a departing worker still holds that.
        return StaffingDelta(hire=list(takewhile(lambda index: index < profile.set_point, free)))
    return StaffingDelta(hire=list(free))


def _least_useful_first(profile: ProfileState) -> Iterator[Worker]:
    """Yields workers in scale-down order. One with two containers ranks by the more useful of them."""
    worth = {}
    for worker in sorted(profile.surging, key=lambda each: -each.index):
        if (old := worker.predecessor) and not (old.stop_reason or old.is_unavailable):
            worth[worker] = max(worker.state, old.activity if old.health else WorkerState.UNKNOWN)
    for state in HIRED_STATES:
        yield from (worker for worker, rank in worth.items() if rank is state)
        yield from (worker for worker in profile.highest_first(state) if worker not in worth)

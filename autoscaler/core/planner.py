"""Compares a set point with the ledger. Workers that are only asked for count as staff."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count, islice, takewhile

from autoscaler.core.ledger import STAFF_STATES, Staff, WorkerState


@dataclass(frozen=True, slots=True)
class StaffingDelta:
    """The indexes to fill and to vacate."""

    hire: Sequence[int] = ()
    dismiss: Sequence[int] = ()


def plan(staff: Staff) -> StaffingDelta:
    shortfall = staff.set_point - staff.headcount
    if shortfall < 0:
        candidates = chain.from_iterable(map(staff.highest_first, STAFF_STATES))
        return StaffingDelta(dismiss=[worker.index for worker in islice(candidates, -shortfall)])
    if shortfall == 0:
        return StaffingDelta()

    vacant = (worker.index for worker in staff.lowest_first(WorkerState.VACANT))
    free = islice(chain(vacant, count(len(staff.workers))), shortfall)
    if staff.spec.indexed:
        # A shard whose index is still taken waits for it, where another worker would take the next.
        return StaffingDelta(hire=list(takewhile(lambda index: index < staff.set_point, free)))
    return StaffingDelta(hire=list(free))

"""Finds the applications that no manager looks after, and removes them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from autoscaler.managers.cluster import leases
from autoscaler.managers.cluster.driver import ClusterBusy, MarkingDriver, NotNow, Sighting
from autoscaler.managers.cluster.nodes import Nodes
from autoscaler.model.errors import AutoscalerError, Reason

State = Literal["kept", "abandoned", "removed", "failed"]


@dataclass(frozen=True, slots=True)
class Finding:
    id: str
    pool: str
    containers: int
    renewed_at: float | None
    """None if it has lost its mark."""
    lease: float
    state: State
    error: str = ""


async def clean_up(
    driver: MarkingDriver, pool: str | None, *, dry_run: bool, watching: Callable[[float], None] = lambda _: None
) -> list[Finding]:
    """Covers every pool if `pool` is None. `watching` is told how many seconds the wait for signs of life takes."""
    try:
        await driver.connect(Nodes(lambda _: None))
        seen = [each for each in await driver.applications() if pool in (None, each.pool)]
        findings = {each.id: _finding(each, "kept") for each in sorted(seen, key=lambda each: (each.pool, each.id))}
        if suspects := [each for each in seen if leases.is_overdue(each.mark)]:
            watching(leases.time_to_watch(suspects))
            for each in await leases.still_silent(driver, suspects):
                findings[each.id] = _finding(each, "abandoned") if dry_run else await _remove(driver, each)
        return list(findings.values())
    except (ClusterBusy, NotNow) as error:
        raise AutoscalerError(f"cannot list the applications: {error}", Reason.UNAVAILABLE) from None
    finally:
        await driver.close()


async def _remove(driver: MarkingDriver, seen: Sighting) -> Finding:
    try:
        return _finding(seen, "removed" if await driver.remove_application(seen) else "kept")
    except (ClusterBusy, NotNow, AutoscalerError) as error:
        return _finding(seen, "failed", str(error))


def _finding(seen: Sighting, state: State, error: str = "") -> Finding:
    return Finding(seen.id, seen.pool, seen.containers, seen.mark.renewed_at or None, seen.mark.lease, state, error)

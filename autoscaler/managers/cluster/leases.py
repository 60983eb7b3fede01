"""Tells applications that have a manager from those that have none, by a mark that each manager keeps renewing."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Sequence

from autoscaler.managers.cluster.driver import Attachment, ClusterBusy, MarkingDriver, NotNow, Sighting
from autoscaler.managers.cluster.handles import Mark, Tenant
from autoscaler.managers.cluster.throttle import faults_as_refusals

SHORTEST_PERIOD = 1.0
LONGEST_PERIOD = 10.0
_PERIODS_TO_WATCH = 3

log = logging.getLogger(__name__)


def period(lease: float) -> float:
    return min(max(lease / 5, SHORTEST_PERIOD), LONGEST_PERIOD) if lease else LONGEST_PERIOD


async def keep_renewing(tenant: Tenant, attachment: Attachment) -> None:
    """It goes round the pacer, whose pauses would make a live manager look dead just after an outage."""
    failure = ""
    while True:
        await asyncio.sleep(period(tenant.registration.lease))
        try:
            with faults_as_refusals(tenant.id):
                await attachment.renew()
            failure = ""
        except (ClusterBusy, NotNow) as error:
            if str(error) != failure:
                log.warning("Cannot renew the mark of the application %s: %s", tenant.id, error)
            failure = str(error)


def is_overdue(mark: Mark) -> bool:
    # Its manager may have lived until just before the next renewal.
    return time.time() - mark.renewed_at > mark.lease + period(mark.lease)


def time_to_watch(suspects: Sequence[Sighting]) -> float:
    return _PERIODS_TO_WATCH * max(period(each.mark.lease) for each in suspects)


async def still_silent(driver: MarkingDriver, suspects: Sequence[Sighting]) -> list[Sighting]:
    """An old mark alone proves nothing: clocks differ, and the cluster may only just have come back."""
    await asyncio.sleep(time_to_watch(suspects))
    marks = {each.id: each.mark for each in suspects}
    return [each for each in await driver.applications() if marks.get(each.id) == each.mark]

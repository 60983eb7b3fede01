"""Checks that a wait for done workers cannot succeed once their work has been cut short."""

from __future__ import annotations

import math
from typing import NamedTuple

from autoscaler.core import views
from autoscaler.core.state.effects import Effects
from autoscaler.core.state.ledger import ProfileState, Worker
from autoscaler.core.workforce import Workforce
from autoscaler.model.errors import AutoscalerError
from autoscaler.model.events import EventKind
from autoscaler.simulation.world import Violation


class _Before(NamedTuple):
    """A profile as the last stored step left it."""

    unfinished: list[int]
    indexed: bool
    set_point: int
    expires_at: float
    directive_digest: str
    timestamp: int


class WaitChecks:
    def __init__(self) -> None:
        self._before: dict[str, _Before] = {}
        self._since = 0.0

    def stepped(self, workforce: Workforce, effects: Effects, now: float) -> None:
        exited = {event.worker for event in effects.events if event.kind == EventKind.EXITED}
        for profile in effects.changed_profiles if not (workforce.stopping or workforce.fault) else ():
            if before := self._before.get(profile.name):
                workers = (profile.workers[index] for index in before.unfinished if index < len(profile.workers))

                if any(_is_stopped(worker) and worker.name not in exited for worker in workers):
                    self._check_loss(workforce, profile, before, now)
        self._before = {name: _summarise(profile) for name, profile in workforce.ledger.profiles.items()}
        self._since = now

    def _check_loss(self, workforce: Workforce, profile: ProfileState, before: _Before, now: float) -> None:
        undirected = (before.directive_digest, before.timestamp) == (profile.directive_digest, profile.timestamp)
        # A ttl on a set point of zero lowers nothing: it was the directive that scaled the workers away.
        lapsed = before.expires_at <= now and before.set_point > 0
        if lapsed and undirected and not (profile.removed or profile.has_policy or profile.set_point):
            since = now  # Even a wait that begins after the ttl has run out must fail.
        elif before.indexed and profile.spec.indexed:
            since = self._since
        else:
            return
        try:
            views.is_done(workforce, profile.name, since=since)
        except AutoscalerError:
            return
        raise Violation("a wait fails if work is cut short", profile.name)


def _summarise(profile: ProfileState) -> _Before:
    unfinished = [each.index for each in profile.workers if each.hired and not (each.done or each.failure)]
    expires_at = profile.expires_at or math.inf
    return _Before(
        unfinished, profile.spec.indexed, profile.set_point, expires_at, profile.directive_digest, profile.timestamp
    )


def _is_stopped(worker: Worker) -> bool:
    """Whether the worker was dismissed with no time to finish."""
    return not worker.hired and all(each.drain_until is None for each in worker.containers)

"""Holds each step of the controller against the cluster's truth and the callers' promises."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from operator import attrgetter

from autoscaler.controller.controller import Outcome
from autoscaler.core import invariants
from autoscaler.core.errors import AutoscalerError
from autoscaler.core.events import Event, EventKind
from autoscaler.core.exits import Cause
from autoscaler.core.journal import Effects
from autoscaler.core.ledger import Container, StopReason, Worker
from autoscaler.core.resources import ContainerRequest, ExitStatus
from autoscaler.core.workforce import Workforce
from autoscaler.simulation.promises import Promises
from autoscaler.simulation.scenario import Scenario
from autoscaler.simulation.truth import Truth
from autoscaler.simulation.world import Violation, World

_TIME_TO_REPORT = 5.0


def _values(record_type: type, *leave_out: str) -> attrgetter[object]:
    return attrgetter(*(field.name for field in dataclasses.fields(record_type) if field.name not in leave_out))


_worker_values = _values(Worker, "staff", "container")
_container_values = _values(Container, "waiting_for")


class Judge:
    def __init__(self, world: World, scenario: Scenario, truth: Truth) -> None:
        self.promises = Promises(scenario)
        self.steps = 0
        self._world = world
        self._scenario = scenario
        self._truth = truth
        self._auditor = invariants.Auditor()
        self._workforce: Workforce | None = None
        self._synced_at = math.inf
        self._open: dict[str, ContainerRequest] = {}
        """Each worker's stored request, until its exit is stored."""
        self._stopped: set[int] = set()
        self._hired: set[str] = set()
        self._failures: Counter[str] = Counter()
        self._floors_mb: dict[str, dict[str, int]] = {}
        """By profile and worker, the least that an OOM entitles it to."""
        self._committed: dict[str, object] = {}

    @property
    def uncounted(self) -> list[str]:
        """The workers that have a container whose exit is not stored."""
        return list(self._open)

    def loaded(self, workforce: Workforce) -> None:
        """After a restart, or a commit that failed."""
        self._workforce, self._synced_at = workforce, math.inf
        self.promises.check(workforce.ledger, self._world.clock.now, deciding=False)
        for container_id, container in self._truth.live.items():
            if container_id not in workforce.ledger.owners:
                raise Violation("nothing runs that the store does not know", container.request.worker)
        found = _records(workforce)
        if not workforce.stopping and found != self._committed:
            lost = sorted(name for name in found | self._committed if found.get(name) != self._committed.get(name))
            raise Violation("a restart forgets nothing", ", ".join(lost))

    def stepped(self, workforce: Workforce, outcome: Outcome) -> None:
        self.steps += 1
        now, effects = self._world.clock.now, outcome.effects
        if workforce is not self._workforce:
            self.loaded(workforce)
        for call, reply in outcome.replies.items():
            if not isinstance(reply, AutoscalerError):
                self.promises.acknowledged(call, reply, now)
        if effects is None:
            invariants.check(workforce)
            return
        for event in effects.events:
            self._world.trace("controller", "%s", event.message)
        if workforce.synced:
            self._synced_at = min(self._synced_at, now)
        deciding = workforce.synced and not workforce.stopping and not workforce.fault
        self.promises.check(workforce.ledger, now, deciding=deciding)
        self._check_effects(workforce, effects)
        if deciding:
            self.promises.lowered.clear()
        self._auditor.check(workforce, effects)
        self._committed = _records(workforce)

    def _check_effects(self, workforce: Workforce, effects: Effects) -> None:
        exited = set()
        for event in effects.events:
            if event.kind == EventKind.EXITED:
                self._check_exit(workforce, event)
                exited.add(event.worker)
        for event in effects.events:
            # Its workers may have been dismissed and hired anew within this one step.
            if event.kind == EventKind.SCALED and event.profile and not event.set_point:
                self._floors_mb.pop(event.profile, None)
        for worker in effects.changed_workers:
            self._check_worker(worker, exited=worker.name in exited)
        for request in effects.requests:
            self._check_request(workforce, request)
        for container_id in effects.releases:
            if container_id in self._truth.live and container_id not in self._stopped:
                raise Violation("a crash restarts no worker", f"container {container_id} is released for no reason")

    def _check_exit(self, workforce: Workforce, event: Event) -> None:
        request = self._open.pop(event.worker or "", None)
        if request is None or request.attempt != event.attempt:
            raise Violation("each exit is counted once", f"attempt {event.attempt} of {event.worker} ends again")
        if request.id in self._truth.live:
            raise Violation("a crash restarts no worker", f"container {request.id} is written off while it lives")
        exit = self._truth.exits.get(request.id)
        if event.exit_status not in (ExitStatus.ABORTED, exit and exit.status):
            raise Violation("each exit is counted once", f"container {request.id} never had {event.exit_status}")
        if exit and event.cause == Cause.OUT_OF_MEMORY and request.worker in self._hired:
            spec = workforce.ledger.worker(request.worker).staff.spec
            floor_mb = min(int(exit.peak_mb * spec.memory_factor), self._scenario.lowest_cap_mb(spec))
            self._floors_mb.setdefault(request.launch.profile, {})[request.worker] = floor_mb

    def _check_worker(self, worker: Worker, *, exited: bool) -> None:
        name, container = worker.name, worker.container
        if worker.failures > self._failures[name] + exited:
            raise Violation("each exit is counted once", f"{name} has more failures than exits")
        self._failures[name] = worker.failures
        if worker.hired:
            self._hired.add(name)
        else:
            if name in self._hired and worker.staff.name not in self.promises.lowered:
                raise Violation("a crash restarts no worker", f"{name} is dismissed for no reason")
            self._hired.discard(name)
            self._floors_mb.get(worker.staff.name, {}).pop(name, None)
        if container and container.stop_reason and container.id not in self._stopped:
            self._stopped.add(container.id)
            real = self._truth.live.get(container.id)
            just_back = self._world.clock.now - self._synced_at < _TIME_TO_REPORT
            if container.stop_reason is StopReason.START_TIMEOUT and real and real.running and just_back:
                raise Violation("a crash restarts no worker", f"{name} timed out while no controller could hear it")

    def _check_request(self, workforce: Workforce, request: ContainerRequest) -> None:
        name, profile = request.worker, request.launch.profile
        self._truth.specs[profile] = workforce.ledger.worker(name).staff.spec
        self._open[name] = request
        colleagues = sum(
            each.launch.profile == profile and (other in self._hired or other == name)
            for other, each in self._open.items()
        )
        if colleagues > self.promises.set_points[profile]:
            raise Violation("a released container is not replaced", f"{name} takes {profile} over its set point")
        floor_mb = self._floors_mb.get(profile, {}).get(name, 0)
        if request.memory_mb + -request.memory_mb % self._scenario.increment_mb < floor_mb:
            raise Violation("an enlarged size is kept", f"{name} asks for {request.memory_mb} MiB, not {floor_mb}")


def _records(workforce: Workforce) -> dict[str, object]:
    return {
        worker.name: (_worker_values(worker), worker.container and _container_values(worker.container))
        for staff in workforce.ledger.all_staff()
        for worker in staff.workers
        if worker.hired or worker.attempt
    }

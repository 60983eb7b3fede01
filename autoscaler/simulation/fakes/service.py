"""The controller's process, which can die between any two steps, and the supervisor that starts it again."""

from __future__ import annotations

import math
from collections.abc import Sequence
from random import Random

from autoscaler.controller.controller import Call, Controller, Input, StepResult, Stop
from autoscaler.controller.store.sqlite import SqliteStore
from autoscaler.core.commands import Receipt
from autoscaler.managers.simulated.clock import Timer
from autoscaler.model.errors import AutoscalerError, Reason
from autoscaler.simulation.checks.checker import Checker
from autoscaler.simulation.fakes.connection import SimulatedConnection
from autoscaler.simulation.fakes.disk import Crash, Disk
from autoscaler.simulation.fakes.manager import Manager
from autoscaler.simulation.fakes.network import Respond, unavailable
from autoscaler.simulation.scenario import Scenario
from autoscaler.simulation.world import Fault, Violation, World

_PATIENCE_TO_STOP = 20.0


class Service:
    """Does what `controller.loop` and `controller.runtime` do with threads."""

    _connection: SimulatedConnection

    def __init__(self, world: World, scenario: Scenario, disk: Disk, manager: Manager, checker: Checker) -> None:
        self.controller: Controller | None = None
        self._world = world
        self._scenario = scenario
        self._disk = disk
        self._manager = manager
        self._checker = checker
        self._inbox: list[Input] = []
        self._callers: dict[Call, Respond[Sequence[Receipt]]] = {}
        self._timer: Timer | None = None
        self._finish_at = math.inf
        self._ending = False

    def start(self) -> None:
        world, scenario = self._world, self._scenario
        store, random = SqliteStore(self._disk, "memory"), Random(world.random.getrandbits(64))
        try:
            self.controller = Controller("pool", scenario.definitions, store, scenario.lease, random)
        except (Crash, AutoscalerError) as error:
            if isinstance(error, AutoscalerError) and error.reason is not Reason.STATE_UNWRITABLE:
                raise
            world.within(0.1, 3, self.start)
            return
        world.trace("controller", "starts epoch %d", self.controller.registration.epoch)
        self._checker.loaded(self.controller.workforce)
        self._connection = SimulatedConnection(world, self._manager, self.controller.registration, self.tell)
        if self._ending:
            self.tell(Stop())

    def kill(self) -> None:
        world = self._world
        world.trace("controller", "is gone")
        self._connection.close()
        if self._timer:
            self._timer.cancel()
        callers, self._callers = self._callers, {}
        self.controller, self._inbox, self._finish_at = None, [], math.inf
        for respond in callers.values():
            respond(unavailable("the controller died"))
        world.within(0.1, 40 if world.chance(0.15) else 2, self.start)

    def stop(self, *, for_good: bool = False) -> None:
        """Ends the workers, then the application, then the process.

        The last stop leaves the application alone, since its end would hide a container that was not released.
        """
        self._ending = for_good
        if not for_good:
            self._finish_at = min(self._finish_at, self._world.clock.now + _PATIENCE_TO_STOP)
        self.tell(Stop())

    def call(self, call: Call, respond: Respond[Sequence[Receipt]]) -> None:
        if self.controller and self.controller.started:
            self._callers[call] = respond
            self.tell(call)
        else:
            respond(unavailable("the controller is not listening"))

    def tell(self, item: Input) -> None:
        if not self._inbox:
            # The pause lets inputs gather, as they do while a real step waits for the disk.
            self._step_at(self._world.clock.now + self._world.random.choice((0.001, 0.02, 0.3)))
        self._inbox.append(item)

    def _step_at(self, when: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._world.clock.call_at(when, self._step)

    def _step(self) -> None:
        controller, now = self.controller, self._world.clock.now
        assert controller is not None
        inputs, self._inbox = self._inbox, []
        try:
            outcome = controller.step(inputs, now)
            self._checker.stepped(controller.workforce, outcome)
            self._hand_over(outcome)
        except Crash:
            self.kill()
            return
        workforce = controller.workforce
        if workforce.fault and workforce.fault.reason is not Reason.APPLICATION_ENDED:
            raise Violation("the pool halts only if its application ends", str(workforce.fault))
        if workforce.fault or (controller.store_failure and not controller.started):
            self.kill()
        elif self._finish_at < math.inf and (
            not workforce.ledger.owners or controller.store_failure or now >= self._finish_at
        ):
            if session := self._connection.link.session:
                self._manager.finish(session, lambda reply: None)
            self.kill()
        elif not self._inbox:
            if outcome.next_deadline is not None and outcome.next_deadline <= now:
                raise Violation("the loop does not spin", "the next deadline has already passed")
            self._step_at(min(outcome.next_deadline or math.inf, self._finish_at))

    def _hand_over(self, outcome: StepResult) -> None:
        effects = outcome.effects
        eventful = outcome.replies or (effects and (effects.requests or effects.releases or effects.forgets))
        if eventful and self._world.inject(Fault.CRASH_BEFORE_SEND, 0.025, "controller"):
            raise Crash
        if effects:
            self._connection.submit(effects)
        if outcome.wants_snapshot:
            self._connection.request_snapshot()
        if eventful and self._world.inject(Fault.CRASH_BEFORE_REPLY, 0.025, "controller"):
            raise Crash
        for call, reply in outcome.replies.items():
            self._callers.pop(call)(reply)

"""Those who call the controller, and retry until it answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count

from autoscaler.controller.inputs import Call
from autoscaler.core.commands import Apply, Command, Receipt, Remove, Report, Rerun
from autoscaler.core.directive import Directive
from autoscaler.core.errors import AutoscalerError, Reason
from autoscaler.simulation.network import Network, Respond
from autoscaler.simulation.scenario import MOST_WORKERS, Scenario
from autoscaler.simulation.service import Service
from autoscaler.simulation.world import World

_PASSING = (Reason.UNAVAILABLE, Reason.STATE_UNWRITABLE, Reason.APPLICATION_ENDED, Reason.POOL_STOPPED)
_DERIVED = "big"


class Callers:
    def __init__(self, world: World, scenario: Scenario, service: Service) -> None:
        self.unanswered = 0
        self._world = world
        self._scenario = scenario
        self._service = service
        self._network = Network(world)
        self._numbers = count(1)

    def start(self) -> None:
        for _ in range(self._world.random.randint(2, 12)):
            when = self._world.random.uniform(0, self._scenario.seconds)
            # Some come in bursts, so that a scale-down meets requests that are not yet filled.
            for _ in range(self._world.random.choice((1, 1, 1, 3))):
                self._world.within(when, when + 0.5, self._command)

    def report(self, report: Report, answered: Callable[[], None]) -> None:
        self._send(f"report of {report.worker}", report, "", lambda reply: answered())

    def _send(self, name: str, command: Command, request_id: str, answered: Callable[[object], None]) -> None:
        def serve(respond: Respond[Sequence[Receipt]]) -> None:
            self._service.call(Call(command, request_id), respond)

        def done(reply: Sequence[Receipt] | AutoscalerError) -> None:
            if isinstance(reply, AutoscalerError) and reply.reason in _PASSING:
                self._world.within(0.5, 4, lambda: self._network.call(name, serve, done))
            else:
                self.unanswered -= 1
                answered(reply)

        self.unanswered += 1
        self._network.call(name, serve, done)

    def _command(self) -> None:
        world, name = self._world, f"call-{next(self._numbers)}"
        request_id = name
        command: Command
        match world.random.choices(("scale", "stamped", "batch", "rerun", "remove"), (8, 4, 2, 2, 1))[0]:
            case "scale":
                command = Apply((self._directive(None),))
            case "stamped":  # Its timestamp alone must make a retry safe.
                command, request_id = Apply((self._directive(int(world.clock.now * 1000)),)), ""
            case "batch":
                command = Apply((self._directive(None), self._directive(None)))
            case "rerun":
                command = Rerun(self._profile())
            case _:
                command = Remove(self._profile())
        world.trace("caller", "%s: %s", name, _shown(command))
        self._send(name, command, request_id, lambda reply: world.trace("caller", "%s: %s", name, _verdict(reply)))

    def _profile(self) -> str:
        return self._world.random.choice((*self._scenario.definitions, *self._scenario.definitions, _DERIVED))

    def _directive(self, timestamp: int | None) -> Directive:
        random, profile = self._world.random, self._profile()
        set_point = max(0, random.randint(-1, MOST_WORKERS))
        ttl = random.uniform(1, 20) if self._world.chance(0.15) else None
        if not self._world.chance(0.7 if profile == _DERIVED else 0.1):
            return Directive(profile, set_point, timestamp=timestamp, ttl=ttl)
        basis = random.choice([*self._scenario.definitions])
        return Directive(profile, set_point, timestamp=timestamp, ttl=ttl, basis=basis, add=[("memory", "500")])


def _shown(command: Command) -> str:
    if not isinstance(command, Apply):
        return repr(command)
    return "; ".join(
        f"{each.profile}={each.set_point}"
        + (f" from {each.basis}" if each.basis else "")
        + (f" at {each.timestamp}" if each.timestamp else "")
        + (f" for {each.ttl:.1f}s" if each.ttl else "")
        for each in command.directives
    )


def _verdict(reply: object) -> str:
    return f"refused: {reply}" if isinstance(reply, AutoscalerError) else "acknowledged"

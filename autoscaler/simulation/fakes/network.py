"""A simulated network, on which calls are lost, delayed, repeated and reordered."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from autoscaler.controller.resource_manager.client import CALL_DEADLINE
from autoscaler.model.errors import AutoscalerError, Reason
from autoscaler.simulation.world import Fault, World

Reply = TypeVar("Reply")
Respond = Callable[[Reply | AutoscalerError], None]

_MAX_LATE_DELIVERY = 30.0


def unavailable(why: str) -> AutoscalerError:
    return AutoscalerError(why, Reason.UNAVAILABLE)


class Network:
    def __init__(self, world: World) -> None:
        self._world = world
        self.cut_until = 0.0

    @property
    def is_cut(self) -> bool:
        return self._world.clock.now < self.cut_until

    def latency(self, name: str) -> float:
        slow = self._world.inject(Fault.DELAYED_MESSAGE, 0.04, name)
        return self._world.random.uniform(0.5, 6) if slow else self._world.random.uniform(0.001, 0.05)

    def call(self, name: str, serve: Callable[[Respond[Reply]], None], done: Respond[Reply]) -> None:
        """Sends a request to `serve`, and calls `done` exactly once, with the reply or an error.

        After an error the request may still be served, even much later.
        """
        world = self._world

        def fail() -> None:
            delay = CALL_DEADLINE if world.chance(0.1) else world.random.uniform(0.01, 1)
            world.clock.call_later(delay, lambda: done(unavailable(f"{name} got no answer")))

        def respond(reply: Reply | AutoscalerError) -> None:
            if self.is_cut or world.inject(Fault.LOST_REPLY, 0.05, name):
                fail()
            else:
                world.clock.call_later(self.latency(name), lambda: done(reply))

        def serve_late() -> None:
            world.within(0.1, _MAX_LATE_DELIVERY, lambda: serve(lambda reply: None))

        if self.is_cut or world.inject(Fault.LOST_REQUEST, 0.05, name):
            fail()
        elif world.inject(Fault.REORDERED_MESSAGE, 0.05, name):
            fail()  # The caller moves on, so its next calls overtake this one.
            serve_late()
        else:
            world.clock.call_later(self.latency(name), lambda: serve(respond))
            if world.inject(Fault.REPEATED_MESSAGE, 0.08, name):
                serve_late()

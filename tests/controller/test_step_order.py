"""A step stores, then replies, then sends."""

from random import Random
from types import SimpleNamespace

from autoscaler.config.directive import Directive
from autoscaler.config.inheritance import resolve
from autoscaler.config.profile import Profile
from autoscaler.controller.controller import Call, Controller, Registered
from autoscaler.controller.store.base import NoStore
from autoscaler.core.commands import Apply
from autoscaler.model.protocol import ManagerInfo, Node, WatchBatch


def test_a_step_stores_then_replies_then_sends():
    order = []

    class RecordingStore(NoStore):
        def commit(self, effects, clock):
            order.append("store")

    controller = Controller("pool", resolve({"w": Profile("work")}), RecordingStore(), 0, Random(0))
    controller.step([Registered(ManagerInfo("test")), WatchBatch(cursor=1, snapshot=True, nodes=[Node("node")])], 0)
    order.clear()
    sink = SimpleNamespace(submit=lambda effects: order.append(f"send {len(effects.requests)}"))
    controller.run_step([Call(Apply((Directive("w", 2),)))], 1, lambda replies, now: order.append("reply"), sink)
    assert order == ["store", "reply", "send 2"]

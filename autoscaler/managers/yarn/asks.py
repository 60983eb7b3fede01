"""Requests that YARN has yet to grant, and the nodes that they keep off."""

from __future__ import annotations

import json
import math
import random
import time
from collections.abc import Collection
from dataclasses import dataclass, replace

from autoscaler.managers.cluster.handles import ContainerHandle
from autoscaler.managers.cluster.nodes import Target

_IDS_PER_SECOND = 1_000_000
_MAX_PREFERRED_NODES = 20
_PREFERRED_NODES_TIMEOUT = 5.0


@dataclass(frozen=True, slots=True)
class Ask:
    id: int
    """YARN's allocation request id. Each ask has its own, so a grant for one that was withdrawn is easy to tell."""
    memory_mb: int
    cores: int
    target: Target
    preferred: tuple[str, ...] = ()
    """Asked for alone at first, to keep off a disfavored node. YARN would take a mere preference as a hint."""

    @property
    def nodes(self) -> Collection[str]:
        """Empty if any will do."""
        return self.preferred or self.target.only or ()

    def encode(self) -> str:
        only = None if self.target.only is None else sorted(self.target.only)
        return json.dumps([self.id, self.memory_mb, self.cores, only, sorted(self.target.avoided), self.preferred])

    @staticmethod
    def decode(text: str) -> Ask:
        ask_id, memory_mb, cores, only, avoided, preferred = json.loads(text)
        target = Target(None if only is None else frozenset(only), frozenset(avoided))
        return Ask(ask_id, memory_mb, cores, target, tuple(preferred))


class Asks:
    def __init__(self) -> None:
        self.waiting: dict[ContainerHandle, Ask] = {}
        self._handles: dict[int, ContainerHandle] = {}
        self._last_id = 0

    def restore(self, handle: ContainerHandle) -> None:
        """The ResourceManager may still hold it. Sending it again under the same id replaces that one."""
        if "ask" in handle.notes:
            self._put(handle, Ask.decode(handle.notes["ask"]))

    def add(self, handle: ContainerHandle, target: Target, nodes: Collection[str]) -> None:
        cores = max(1, math.ceil(handle.request.launch.cores))
        self._replace(handle, Ask(self._next_id(), handle.request.memory_mb, cores, target, _preferred(target, nodes)))

    def widen(self, now: float) -> None:
        """Asks whose preferred nodes have shown no room take any node of their target."""
        for handle, ask in list(self.waiting.items()):
            if ask.preferred and abs(now - ask.id / _IDS_PER_SECOND) > _PREFERRED_NODES_TIMEOUT:
                self._replace(handle, replace(ask, id=self._next_id(), preferred=()))

    def withdraw(self, handle: ContainerHandle) -> None:
        if ask := self.waiting.pop(handle, None):
            del self._handles[ask.id]

    def handle_for(self, ask_id: int) -> ContainerHandle | None:
        return self._handles.get(ask_id)

    def blacklist(self) -> set[str]:
        """YARN has one for the whole application, so a node that some ask names must stay off it."""
        targets = {ask.target for ask in self.waiting.values()}
        avoided = {node for target in targets for node in target.avoided}
        return avoided.difference(*(target.only for target in targets if target.only))

    def _next_id(self) -> int:
        """By the clock, so that no earlier manager has used it. The scheduler serves lower ids first."""
        return max(self._last_id + 1, int(time.time() * _IDS_PER_SECOND))

    def _replace(self, handle: ContainerHandle, ask: Ask) -> None:
        self.withdraw(handle)
        handle.note(ask=ask.encode())
        self._put(handle, ask)

    def _put(self, handle: ContainerHandle, ask: Ask) -> None:
        self.waiting[handle], self._handles[ask.id] = ask, handle
        self._last_id = max(self._last_id, ask.id)


def _preferred(target: Target, nodes: Collection[str]) -> tuple[str, ...]:
    if target.disfavored not in nodes or not target.allows(target.disfavored):
        return ()
    others = [node for node in nodes if node != target.disfavored and target.allows(node)]
    return tuple(random.sample(others, min(len(others), _MAX_PREFERRED_NODES)))

"""The methods of `AsyncPool` and `AsyncClient`. Each is described in `Controls`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from asyncio import wrap_future
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import closing
from datetime import datetime
from typing import Literal

from autoscaler.api import arguments
from autoscaler.api.transport.base import Goal, Transport, in_thread
from autoscaler.config.directive import Directive
from autoscaler.core.commands import Command, Receipt, Remove, Rerun
from autoscaler.model.events import Event
from autoscaler.model.status import Explanation, OutputLine, PoolStatus


class AsyncControls(ABC):
    """No method blocks the event loop, and a wait may be cancelled."""

    @abstractmethod
    async def _transport(self) -> Transport: ...

    @abstractmethod
    async def stop(self) -> None: ...

    async def scale(
        self,
        profile: str,
        workers: int,
        *,
        ttl: float | str | None = None,
        timestamp: int | None = None,
        request_id: str | None = None,
    ) -> Receipt:
        return (await self.apply(Directive(profile, workers, timestamp=timestamp, ttl=ttl), request_id=request_id))[0]

    async def apply(self, *directives: Directive | str, request_id: str | None = None) -> Sequence[Receipt]:
        return await self._execute(arguments.apply(directives), request_id)

    async def update(self, profiles: arguments.Profiles, *, request_id: str | None = None) -> Sequence[Receipt]:
        return await self._execute(await wrap_future(in_thread(lambda: arguments.update(profiles))), request_id)

    async def rerun(self, profile: str, *, request_id: str | None = None) -> Receipt:
        return (await self._execute(Rerun(arguments.name(profile)), request_id))[0]

    async def remove(self, profile: str, *, request_id: str | None = None) -> Receipt:
        return (await self._execute(Remove(arguments.name(profile)), request_id))[0]

    async def report_worker(
        self, worker: str, *, healthy: bool | None = None, busy: bool | None = None, attempt: int | None = None
    ) -> bool:
        return await wrap_future(
            (await self._transport()).report(arguments.heartbeat(worker, healthy, busy, attempt), 0)
        )

    async def wait_dismissed(
        self, worker: str, timeout: float | str | None = None, *, attempt: int | None = None
    ) -> bool:
        return await wrap_future(
            (await self._transport()).report(arguments.listening_heartbeat(worker, attempt), arguments.timeout(timeout))
        )

    async def report_demand(self, profile: str, backlog: int, *, busy: arguments.Busy | None = None) -> Receipt:
        return (await self._execute(arguments.demand(profile, backlog, busy), None))[0]

    async def report_progress(self, profile: str, remaining: int, deadline: float | datetime) -> Receipt:
        return (await self._execute(arguments.progress(profile, remaining, deadline), None))[0]

    async def wait_ready(self, profile: str | None = None, timeout: float | str | None = None) -> None:
        await self._wait(Goal.READY, profile, timeout)

    async def wait_done(
        self, profile: str | None = None, timeout: float | str | None = None, *, fail_fast: bool = True
    ) -> None:
        await self._wait(Goal.DONE if fail_fast else Goal.ENDED, profile, timeout)

    async def status(self, *, workers: bool = True) -> PoolStatus:
        return await wrap_future((await self._transport()).status(workers=workers))

    async def explain(self, worker: str) -> Explanation:
        return await wrap_future((await self._transport()).explain(arguments.name(worker)))

    async def events(self, after: int = 0, *, follow: bool = False) -> AsyncIterator[Event]:
        with closing((await self._transport()).events(arguments.cursor(after), follow=follow)) as feed:
            while batch := await wrap_future(feed.next_batch()):
                for event in batch:
                    yield event

    async def logs(self, worker: str, *, follow: bool = False) -> AsyncIterator[OutputLine]:
        with closing((await self._transport()).logs(arguments.name(worker), follow=follow)) as feed:
            while batch := await wrap_future(feed.next_batch()):
                for line in batch:
                    yield line

    async def preempt(self, worker: str) -> None:
        await wrap_future((await self._transport()).disrupt(arguments.name(worker), preempt=True))

    async def abort(self, worker: str) -> None:
        await wrap_future((await self._transport()).disrupt(arguments.name(worker), preempt=False))

    async def add_node(self, name: str, memory: int | str, *, labels: Mapping[str, str] | None = None) -> None:
        await wrap_future((await self._transport()).change_node(arguments.new_node(name, memory, labels)))

    async def edit_node(
        self,
        name: str,
        *,
        labels: Mapping[str, str] | None = None,
        remove_labels: Iterable[str] = (),
        state: Literal["active", "paused", "draining"] | None = None,
    ) -> None:
        await wrap_future(
            (await self._transport()).change_node(arguments.node_change(name, labels, remove_labels, state))
        )

    async def remove_node(self, name: str) -> None:
        await wrap_future((await self._transport()).change_node(arguments.node_removal(name)))

    async def audit(self) -> Sequence[str]:
        return await wrap_future((await self._transport()).audit())

    async def _execute(self, command: Command, request_id: str | None) -> Sequence[Receipt]:
        return await wrap_future((await self._transport()).execute(command, arguments.request_id(request_id)))

    async def _wait(self, goal: Goal, profile: str | None, timeout: float | str | None) -> None:
        transport = await self._transport()
        await wrap_future(transport.wait(goal, arguments.optional_name(profile), arguments.timeout(timeout)))

"""`Pool` for asyncio programs."""

from __future__ import annotations

import os
from asyncio import shield, wrap_future
from collections.abc import Mapping
from typing import Self

from autoscaler.api.async_methods import AsyncControls
from autoscaler.api.pool import ManagerTable, OutputCallback, Pool, outcome_of
from autoscaler.api.transport.base import in_thread
from autoscaler.api.transport.local import LocalTransport
from autoscaler.config.profile import Profile


class AsyncPool(AsyncControls):
    """Takes the same arguments as `Pool`. Use it in `async with`."""

    def __init__(
        self,
        profiles: Mapping[str, Profile],
        *,
        name: str = "pool",
        manager: ManagerTable | None = None,
        state_dir: str | os.PathLike[str] | None = None,
        on_output: OutputCallback | None = None,
    ) -> None:
        self._pool = Pool(profiles, name=name, manager=manager, state_dir=state_dir, on_output=on_output)

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        *,
        manager: ManagerTable | None = None,
        state_dir: str | os.PathLike[str] | None = None,
        on_output: OutputCallback | None = None,
    ) -> Self:
        pool = cls.__new__(cls)
        pool._pool = Pool.from_file(path, manager=manager, state_dir=state_dir, on_output=on_output)
        return pool

    async def __aenter__(self) -> Self:
        try:
            await self._transport()
        except BaseException as error:
            # If this task was cancelled, the start goes on in its thread, and must be undone.
            await self.__aexit__(type(error), error, None)
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await shield(wrap_future(in_thread(lambda: self._pool._stop(outcome_of(error)))))

    async def stop(self) -> None:
        await shield(wrap_future(in_thread(self._pool.stop)))

    async def detach(self) -> None:
        await shield(wrap_future(in_thread(self._pool.detach)))

    async def _transport(self) -> LocalTransport:
        return self._pool._transport() if self._pool._runtime else await wrap_future(in_thread(self._pool._transport))

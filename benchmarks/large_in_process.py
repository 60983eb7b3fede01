"""A controller and its durable store, stepped by hand, with no gRPC."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from multiprocessing import get_context
from pathlib import Path
from random import Random
from typing import TypeVar

from autoscaler import Profile
from autoscaler._util.gc import collect_garbage_seldom
from autoscaler.config.inheritance import resolve
from autoscaler.controller.controller import Controller, Input
from autoscaler.controller.store.sqlite import open_store
from autoscaler.core.state.effects import Effects
from autoscaler.model.errors import AutoscalerError

_T = TypeVar("_T")


@contextmanager
def durable_controller(profiles: Mapping[str, Profile]) -> Iterator[tuple[Controller, Path]]:
    """Yields a controller and its state folder, with the garbage collector tuned as in `autoscaler serve`."""
    collect_garbage_seldom()
    with tempfile.TemporaryDirectory() as folder, closing(open_store(Path(folder), "benchmark")) as store:
        yield Controller("benchmark", resolve(profiles), store, 0, Random(0)), Path(folder)


def step(controller: Controller, now: float, *inputs: Input) -> Effects:
    outcome = controller.step(inputs, now)
    for problem in (controller.store_failure, controller.workforce.fault, *outcome.replies.values()):
        if isinstance(problem, AutoscalerError):
            raise problem
    assert outcome.effects
    return outcome.effects


def in_new_process(function: Callable[..., _T], *arguments: object) -> _T:
    """Calls a function in a new process, so that memory freed by earlier work does not hide what it allocates."""
    context = get_context("forkserver")
    context.set_forkserver_preload([function.__module__])
    with ProcessPoolExecutor(1, context) as executor:
        return executor.submit(function, *arguments).result()

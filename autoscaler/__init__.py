"""An elastic worker pool that replaces preempted and out-of-memory workers, so that the job finishes."""

from __future__ import annotations

import importlib
import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autoscaler.api.async_pool import AsyncPool as AsyncPool
    from autoscaler.api.client import AsyncClient as AsyncClient
    from autoscaler.api.client import Client as Client
    from autoscaler.api.pool import Pool as Pool
    from autoscaler.config.directive import Directive as Directive
    from autoscaler.config.profile import Profile as Profile
    from autoscaler.core.commands import Receipt as Receipt
    from autoscaler.core.memory.sizer import MemorySizer as MemorySizer
    from autoscaler.model.errors import AutoscalerError as AutoscalerError
    from autoscaler.model.errors import InvalidInput as InvalidInput
    from autoscaler.model.errors import Refused as Refused
    from autoscaler.model.errors import TaskFailed as TaskFailed
    from autoscaler.model.errors import WaitTimeout as WaitTimeout
    from autoscaler.model.errors import WorkerFailed as WorkerFailed
    from autoscaler.model.events import Event as Event
    from autoscaler.model.status import Explanation as Explanation
    from autoscaler.model.status import NodeStatus as NodeStatus
    from autoscaler.model.status import OutputLine as OutputLine
    from autoscaler.model.status import PoolStatus as PoolStatus
    from autoscaler.model.status import ProfileStatus as ProfileStatus
    from autoscaler.model.status import WorkerStatus as WorkerStatus
    from autoscaler.tasks.executor import Executor as Executor

# Each public name is imported on first use. The manager and the command line need few, and must start quickly.
_MODULES = {
    "api.async_pool": ("AsyncPool",),
    "api.client": ("AsyncClient", "Client"),
    "api.pool": ("Pool",),
    "core.commands": ("Receipt",),
    "config.directive": ("Directive",),
    "model.errors": ("AutoscalerError", "InvalidInput", "Refused", "TaskFailed", "WaitTimeout", "WorkerFailed"),
    "model.events": ("Event",),
    "config.profile": ("Profile",),
    "core.memory.sizer": ("MemorySizer",),
    "model.status": ("Explanation", "NodeStatus", "OutputLine", "PoolStatus", "ProfileStatus", "WorkerStatus"),
    "tasks.executor": ("Executor",),
}
_MODULE_BY_NAME = {name: module for module, names in _MODULES.items() for name in names}

# Add the handler only once, although Temporal's sandbox runs this module again for each workflow.
if not logging.getLogger(__name__).handlers:
    logging.getLogger(__name__).addHandler(logging.NullHandler())

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_BY_NAME)

    def __getattr__(name):
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)

    def __dir__():
        return __all__

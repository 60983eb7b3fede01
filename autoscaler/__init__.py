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
    from autoscaler.core.commands import Receipt as Receipt
    from autoscaler.core.directive import Directive as Directive
    from autoscaler.core.errors import AutoscalerError as AutoscalerError
    from autoscaler.core.errors import InvalidInput as InvalidInput
    from autoscaler.core.errors import Refused as Refused
    from autoscaler.core.errors import WaitTimeout as WaitTimeout
    from autoscaler.core.errors import WorkerFailed as WorkerFailed
    from autoscaler.core.events import Event as Event
    from autoscaler.core.profile import Profile as Profile
    from autoscaler.core.sizing import MemorySizer as MemorySizer
    from autoscaler.core.status import Explanation as Explanation
    from autoscaler.core.status import NodeStatus as NodeStatus
    from autoscaler.core.status import OutputLine as OutputLine
    from autoscaler.core.status import PoolStatus as PoolStatus
    from autoscaler.core.status import ProfileStatus as ProfileStatus
    from autoscaler.core.status import WorkerStatus as WorkerStatus

# Loaded on first use: the manager's processes and the command line need few of them, and must start quickly.
_MODULES = {
    "api.async_pool": ("AsyncPool",),
    "api.client": ("AsyncClient", "Client"),
    "api.pool": ("Pool",),
    "core.commands": ("Receipt",),
    "core.directive": ("Directive",),
    "core.errors": ("AutoscalerError", "InvalidInput", "Refused", "WaitTimeout", "WorkerFailed"),
    "core.events": ("Event",),
    "core.profile": ("Profile",),
    "core.sizing": ("MemorySizer",),
    "core.status": ("Explanation", "NodeStatus", "OutputLine", "PoolStatus", "ProfileStatus", "WorkerStatus"),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

# Temporal's sandbox runs this module again for each workflow.
if not logging.getLogger(__name__).handlers:
    logging.getLogger(__name__).addHandler(logging.NullHandler())

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__():
        return __all__

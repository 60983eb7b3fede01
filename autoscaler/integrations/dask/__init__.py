"""A Dask cluster whose workers grow when a task needs more memory: `Client(ElasticCluster(...))`."""

import importlib
import importlib.util
from typing import TYPE_CHECKING

if not importlib.util.find_spec("distributed"):
    raise ModuleNotFoundError(
        "the Dask integration needs the distributed package: pip install 'workforce-autoscaler[dask]'",
        name="distributed",
    )

__all__ = ["ElasticCluster", "TaskOutOfMemory"]

if TYPE_CHECKING:
    from autoscaler.integrations.dask.cluster import ElasticCluster
    from autoscaler.integrations.dask.errors import TaskOutOfMemory
else:
    # Loaded on first use, since each worker imports this package and needs neither the pool nor gRPC.
    _MODULES = {"ElasticCluster": "cluster", "TaskOutOfMemory": "errors"}

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

"""Makes the backend that a `[manager]` table names. A cluster's libraries are imported only here, and only if used."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from autoscaler.config.manager import CLUSTER_KINDS, ClusterSettings, LocalSettings
from autoscaler.managers.backend import Backend
from autoscaler.model.errors import AutoscalerError, Reason
from autoscaler.rpc.manager_process import records_path

if TYPE_CHECKING:
    from autoscaler.managers.cluster.driver import Driver


def make_backend(settings: LocalSettings | ClusterSettings, folder: Path) -> Backend:
    for kind in CLUSTER_KINDS:
        if kind != settings.kind and _records_anything(records_path(folder, kind)):
            raise AutoscalerError(
                f'workers may still run on {kind}, and would be doubled; start again with kind = "{kind}" and stop '
                f"the pool, or if they are gone, delete {records_path(folder, kind)}",
                Reason.STATE_IN_USE,
            )
    if isinstance(settings, LocalSettings):
        from autoscaler.managers.local.backend import LocalBackend

        return LocalBackend(settings, folder)
    from autoscaler.managers.cluster.backend import ClusterBackend

    return ClusterBackend(make_driver(settings), settings, folder)


def _records_anything(path: Path) -> bool:
    if path.exists():
        from autoscaler.managers.cluster.store import ClusterStore

        ClusterStore(path).close()  # Deletes an empty one, as a manager that was killed while idle leaves.
    return path.exists()


def make_driver(settings: ClusterSettings) -> Driver:
    """Each cluster's package has a module `driver`, with a function `make_driver` that takes its options."""
    try:
        module = import_module(f"autoscaler.managers.{settings.kind}.driver")
    except ModuleNotFoundError as error:
        raise AutoscalerError(
            f"the {settings.kind} manager needs the module {error.name}; "
            f"install it with pip install 'workforce-autoscaler[{settings.kind}]'",
            Reason.UNSUPPORTED,
        ) from None
    driver: Driver = module.make_driver(settings.options)
    return driver

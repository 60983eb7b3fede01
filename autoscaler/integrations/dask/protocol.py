"""What the cluster and its workers agree on."""

SETTINGS_VARIABLE = "ELASTIC_CLUSTER_SETTINGS"

MEMORY = "autoscaler-memory-mb"
"""A Dask resource. Each worker offers its size, and a task that has run out of memory asks for more than it had."""

RUNNING = "autoscaler-running"
"""From a worker: these tasks are about to run, or still do."""

LEAVING = "autoscaler-leaving"
"""From a worker: it has had SIGTERM."""


def dask_name(worker: str, attempt: int | str | None) -> str:
    """Each attempt has its own, since a lost worker's replacement may join before Dask misses it."""
    return f"{worker}.{attempt}"


def pool_name(name: object) -> str:
    return str(name).rpartition(".")[0]


def attempt_of(name: str) -> int:
    return int(name.rpartition(".")[2])

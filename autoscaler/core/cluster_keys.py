"""The keys that each kind of cluster takes under `[manager]`."""

from __future__ import annotations

from autoscaler.core import values

CLUSTER_READERS: dict[str, dict[str, values.Reader]] = {
    "yarn": {"queue": values.label},
}
CLUSTER_PATH_KEYS: tuple[str, ...] = ()

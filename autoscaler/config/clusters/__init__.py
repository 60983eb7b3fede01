"""The keys that each kind of cluster takes under `[manager]`. Each reader returns a value that JSON can hold."""

from __future__ import annotations

from autoscaler.config import parsers
from autoscaler.config.clusters import kubernetes, nomad, yarn

CLUSTER_READERS: dict[str, dict[str, parsers.Reader]] = {
    "yarn": yarn.READERS,
    "kubernetes": kubernetes.READERS,
    "nomad": nomad.READERS,
}
CLUSTER_PATH_KEYS = (*yarn.PATH_KEYS, *kubernetes.PATH_KEYS, *nomad.PATH_KEYS)
"""Those that are relative to the pool file."""

"""The peers (other programs that the benchmarks compare with), and what each needs to run."""

from __future__ import annotations

import importlib.util
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

_PEERS_OF = {"deciding": ("Ray",), "respawn": ("supervisord", "Nomad"), "scale_up": ("supervisord", "Nomad")}
_PACKAGES = {"Ray": "ray", "supervisord": "supervisor"}
_FETCHED_NOMAD = Path(__file__).parents[1] / ".tools/nomad/bin"


def why_absent(peer: str) -> str:
    """Returns why a peer cannot run on this machine, or an empty string if it can."""
    if peer in _PACKAGES:
        return "" if importlib.util.find_spec(_PACKAGES[peer]) else f"{peer} is not installed; `make bench` installs it"
    if not (shutil.which("nomad") or shutil.which("nomad", path=_FETCHED_NOMAD)):
        return "Nomad is not on the PATH; `make need-nomad` fetches it"
    if os.geteuid() or not Path("/sys/fs/cgroup/memory").is_dir():
        return "Nomad's client needs root and cgroup v1"
    return ""


def absences(benchmarks: Iterable[str]) -> list[str]:
    peers = dict.fromkeys(peer for name in benchmarks for peer in _PEERS_OF.get(name, ()))
    return [reason for peer in peers if (reason := why_absent(peer))]

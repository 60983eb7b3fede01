"""What a pool and the manager process that it starts agree on."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from autoscaler.config.manager import BackendSettings, ClusterSettings, LocalSettings
from autoscaler.model.protocol import Node

LOCK_NAME = "manager.lock"
SOCKET_NAME = "manager.sock"
LOG_NAME = "manager.log"


@dataclass(frozen=True)
class ManagerConfig:
    """The first line of the manager's standard input. It answers with one: empty, or its error as JSON."""

    settings: BackendSettings
    application_id: str
    run_dir: str
    driver_pid: int
    """The process with which the workers end; 0 if they last for the lease instead."""

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"

    @classmethod
    def decode(cls, line: bytes) -> ManagerConfig:
        fields = json.loads(line)
        settings = fields.pop("settings")
        if "options" in settings:
            return cls(ClusterSettings(**settings), **fields)
        settings["nodes"] = tuple(Node(**node) for node in settings["nodes"])
        return cls(LocalSettings(**settings), **fields)


def _digest(settings: BackendSettings) -> bytes:
    return hashlib.blake2b(json.dumps(asdict(settings), sort_keys=True).encode(), digest_size=8).hexdigest().encode()


def records_path(run_dir: Path, kind: str) -> Path:
    """It exists while the folder's manager may have anything on that cluster."""
    return run_dir / f"{kind}.sqlite"


def acquire_lock(run_dir: Path, settings: BackendSettings) -> bool:
    """Makes this process the folder's one manager until it ends, unless another is."""
    descriptor = os.open(run_dir / LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return False
    os.pwrite(descriptor, b"%-20d\n%s\n" % (os.getpid(), _digest(settings)), 0)
    return True


def lock_owner_pid(run_dir: Path) -> int | None:
    """The process id of the folder's manager, if one runs; 0 if it has yet to say."""
    with suppress(FileNotFoundError), open(run_dir / LOCK_NAME, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(file.readline().strip() or 0)
        # Unlocked by name, since a child forked just now would keep it locked past the close.
        fcntl.flock(file, fcntl.LOCK_UN)
    return None


def has_other_settings(run_dir: Path, settings: BackendSettings) -> bool:
    """Whether the folder's manager runs, and was started with other settings."""
    return bool(lock_owner_pid(run_dir)) and _digest(settings) not in (run_dir / LOCK_NAME).read_bytes()


def remove_all_but_logs(run_dir: Path) -> None:
    """Clears a temporary folder. It stays only if a worker or the manager wrote something."""
    with suppress(OSError):
        for entry in run_dir.iterdir():
            if entry.name == "logs":
                with suppress(OSError):
                    entry.rmdir()
            elif entry.is_dir():
                shutil.rmtree(entry, ignore_errors=True)
            elif entry.name != LOG_NAME or not entry.stat().st_size:
                entry.unlink()
        run_dir.rmdir()

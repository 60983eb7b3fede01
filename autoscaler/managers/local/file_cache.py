"""Localizes shipments: keeps one copy of each, and gives each container a working directory with links to them."""

from __future__ import annotations

import asyncio
import os
import secrets
import shutil
import stat
import tarfile
import threading
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from autoscaler.config.local_resources import is_url
from autoscaler.managers.backend import ContainerKey
from autoscaler.managers.local.process.spawn import CannotStart
from autoscaler.model.errors import quoted
from autoscaler.model.protocol import Shipment

_UNUSED_COPY_TTL = 120.0  # Longer than any restart backoff, so that a replacement container finds the copy.
_THREADS = 4


@dataclass(eq=False)
class _Copy:
    version: tuple[object, ...]
    path: Path
    failure: asyncio.Future[str]
    """Resolves to why the copy failed, or to "" once it is complete."""
    users: int = 0
    expiry: asyncio.TimerHandle | None = None


@dataclass
class _WorkDir:
    folder: Path
    copies: list[_Copy] = field(default_factory=list)


class FileCache:
    """Copies and unpacks shipments on worker threads, and deletes a copy some time after its last use."""

    def __init__(self, folder: Path) -> None:
        self._loop = asyncio.get_running_loop()
        self._folder = folder
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="file-cache")
        self._closed = threading.Event()
        self._copies: dict[tuple[object, ...], _Copy] = {}
        self._work_dirs: dict[ContainerKey, _WorkDir] = {}
        for leftover in list(folder.glob("*")):  # Left by a manager that was killed.
            self._remove(leftover)

    async def localize(self, key: ContainerKey, shipments: Sequence[Shipment]) -> None:
        """Prepares the container's working directory, or raises CannotStart. Always call `release` afterwards."""
        work_dir = self._work_dirs[key] = _WorkDir(self._new_path("worker"))
        for shipment in shipments:
            try:
                work_dir.folder.mkdir(parents=True, exist_ok=True)
                work_dir.copies.append(copy := self._acquire_copy(shipment))
                if failure := await asyncio.shield(copy.failure):
                    self._forget(copy)
                    raise ValueError(failure)
                (work_dir.folder / shipment.name).symlink_to(copy.path / "content")
            except (OSError, ValueError) as error:
                raise CannotStart(f"cannot ship {quoted(shipment.source, 200)}: {_cause(error)}") from None

    def folder_of(self, key: ContainerKey) -> str:
        """Returns the container's working directory, or "" if it has no shipments."""
        return str(self._work_dirs[key].folder) if key in self._work_dirs else ""

    def release(self, key: ContainerKey) -> None:
        """Deletes the container's working directory, and lets copies that nobody else uses expire."""
        if work_dir := self._work_dirs.pop(key, None):
            for copy in work_dir.copies:
                copy.users -= 1
                if not copy.users:
                    copy.expiry = self._loop.call_later(_UNUSED_COPY_TTL, self._expire, copy)
            self._remove(work_dir.folder)

    def close(self) -> None:
        self._closed.set()
        self._threads.shutdown(cancel_futures=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _acquire_copy(self, shipment: Shipment) -> _Copy:
        """Returns the copy of the source's current version, perhaps still in progress, and counts one more user."""
        if is_url(shipment.source):
            raise ValueError("only a cluster can fetch a URL")
        found = os.stat(shipment.source)
        if not stat.S_ISREG(found.st_mode):
            raise ValueError("it is not a regular file")
        version = (shipment.source, shipment.archive, found.st_ino, found.st_size, found.st_ctime_ns)
        cached = self._copies.get(version)
        if cached and cached.failure.done() and not (cached.path / "content").exists():
            self._forget(cached)  # It was deleted, as by a tmp cleaner.
        if version not in self._copies:
            path = self._new_path("copy")
            failure = self._loop.run_in_executor(self._threads, self._make_copy, shipment, path)
            self._copies[version] = _Copy(version, path, failure)
        copy = self._copies[version]
        copy.users += 1
        if copy.expiry:
            copy.expiry.cancel()
        return copy

    def _make_copy(self, shipment: Shipment, path: Path) -> str:
        try:
            path.mkdir()
            _copy_or_unpack(shipment, path / "content", self._closed)
        except Exception as error:  # A damaged archive raises errors of many kinds.
            shutil.rmtree(path, ignore_errors=True)
            return _cause(error)
        return ""

    def _forget(self, copy: _Copy) -> None:
        if self._copies.get(copy.version) is copy:
            del self._copies[copy.version]

    def _expire(self, copy: _Copy) -> None:
        self._forget(copy)
        copy.failure.add_done_callback(lambda _: self._remove(copy.path))

    def _new_path(self, kind: str) -> Path:
        return self._folder / f"{kind}-{secrets.token_hex(6)}"

    def _remove(self, path: Path) -> None:
        if not self._closed.is_set():
            self._threads.submit(shutil.rmtree, path, ignore_errors=True)


def _cause(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error) or type(error).__name__


def _copy_or_unpack(shipment: Shipment, destination: Path, closed: threading.Event) -> None:
    if not shipment.archive:
        shutil.copy(shipment.source, destination)
        return
    destination.mkdir()
    unpack = _unzip if shipment.source.lower().endswith(".zip") else _untar
    unpack(shipment.source, destination, closed)


def _unzip(source: str, destination: Path, closed: threading.Event) -> None:
    with zipfile.ZipFile(source) as archive:
        for member in archive.infolist():
            _check_entry(member.filename, closed)
            path = archive.extract(member, destination)
            if not member.is_dir() and (member.external_attr >> 16) & 0o100:
                os.chmod(path, 0o755)


def _untar(source: str, destination: Path, closed: threading.Event) -> None:
    if not hasattr(tarfile, "data_filter"):
        raise ValueError("unpacking a tar file safely needs Python 3.11.4 or later")

    def filter_member(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo:
        _check_entry(member.name, closed)
        # A symlink may point outside the folder, as a virtual environment's link to its interpreter does. Both filters
        # refuse to write through such a link.
        return (tarfile.tar_filter if member.issym() else tarfile.data_filter)(member, folder)

    try:
        archive = tarfile.open(source)  # noqa: SIM115
    except tarfile.ReadError:
        raise ValueError("it is not a tar file") from None
    with archive:
        archive.extractall(destination, filter=filter_member)


def _check_entry(name: str, closed: threading.Event) -> None:
    if closed.is_set():
        raise ValueError("the manager is shutting down")
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise ValueError(f"its entry {quoted(name, 200)} would be outside its folder")

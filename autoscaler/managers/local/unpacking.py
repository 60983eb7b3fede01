"""Copies a file, or unpacks an archive, writing nothing outside the destination. It blocks."""

from __future__ import annotations

import os
import shutil
import tarfile
import threading
import zipfile
from pathlib import Path, PurePosixPath

from autoscaler.model.errors import quoted
from autoscaler.model.protocol import Shipment


def bring(shipment: Shipment, destination: Path, abandoned: threading.Event) -> None:
    if not shipment.archive:
        shutil.copy(shipment.source, destination)
        return
    destination.mkdir()
    unpack = _unzip if shipment.source.lower().endswith(".zip") else _untar
    unpack(shipment.source, destination, abandoned)


def _unzip(source: str, destination: Path, abandoned: threading.Event) -> None:
    with zipfile.ZipFile(source) as archive:
        for member in archive.infolist():
            _check(member.filename, abandoned)
            path = archive.extract(member, destination)
            if not member.is_dir() and (member.external_attr >> 16) & 0o100:
                os.chmod(path, 0o755)


def _untar(source: str, destination: Path, abandoned: threading.Event) -> None:
    if not hasattr(tarfile, "data_filter"):
        raise ValueError("unpacking a tar file safely needs Python 3.11.4 or later")

    def admit(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo:
        _check(member.name, abandoned)
        # A virtual environment links to its interpreter, outside. Both filters refuse to write through such a link.
        return (tarfile.tar_filter if member.issym() else tarfile.data_filter)(member, folder)

    try:
        archive = tarfile.open(source)  # noqa: SIM115
    except tarfile.ReadError:
        raise ValueError("it is not a tar file") from None
    with archive:
        archive.extractall(destination, filter=admit)


def _check(name: str, abandoned: threading.Event) -> None:
    if abandoned.is_set():
        raise ValueError("the manager is shutting down")
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise ValueError(f"its entry {quoted(name, 200)} would be outside its folder")

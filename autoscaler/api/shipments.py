"""Finds profiles' files and archives on this machine."""

from __future__ import annotations

import os
import stat
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from autoscaler.config.local_resources import KEYS, is_url
from autoscaler.config.manager import Endpoint, LocalSettings, ManagerSettings
from autoscaler.config.parsers import located
from autoscaler.config.profile import Definition, Profile, resolve
from autoscaler.model.errors import InvalidInput, quoted


def anchored(profile: Profile, folder: Path) -> Profile:
    def anchor(entry: str) -> str:
        return entry if is_url(entry) else str((folder / os.path.expanduser(entry)).absolute())

    changes: dict[str, Any] = {key: tuple(map(anchor, entries)) for key in KEYS if (entries := getattr(profile, key))}
    return replace(profile, **changes) if changes else profile


def resolve_here(profiles: Mapping[str, Profile]) -> dict[str, Definition]:
    """Relative paths start from the current folder."""
    if isinstance(profiles, Mapping):
        profiles = {
            name: anchored(each, Path()) if isinstance(each, Profile) else each for name, each in profiles.items()
        }
    return resolve(profiles)


def check_sources(definitions: Mapping[str, Definition], manager: ManagerSettings) -> None:
    """A manager that runs on its own reads them on its machine, which may not be this one."""
    if isinstance(manager.backend, Endpoint):
        return
    for name, definition in definitions.items():
        for shipment in definition.spec.shipments():
            with located(f"profiles.{name}.{KEYS[shipment.archive]}"):
                if not is_url(shipment.source):
                    _check_file(shipment.source)
                elif isinstance(manager.backend, LocalSettings):
                    raise InvalidInput(f"only a cluster can fetch {quoted(shipment.source, 200)}; give a path")


def _check_file(path: str) -> None:
    try:
        mode = os.stat(path).st_mode
        if stat.S_ISDIR(mode):
            raise InvalidInput(f"{quoted(path, 200)} is a folder; pack it, and list it under archives")
        if not stat.S_ISREG(mode):
            raise InvalidInput(f"{quoted(path, 200)} is not a regular file")
        open(path, "rb").close()
    except OSError as error:
        raise InvalidInput(f"cannot read {quoted(path, 200)}: {error.strerror}") from None

"""Reads pool files."""

from __future__ import annotations

import os
import re
import stat
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autoscaler._util.text import decode_text
from autoscaler.config import parsers
from autoscaler.config.local_resources import KEYS, is_url
from autoscaler.config.profile import PROFILE_READERS, InitialProfile, Profile, resolve
from autoscaler.model.endpoint import Endpoint
from autoscaler.model.errors import InvalidInput, Reason, quoted
from autoscaler.model.limits import MAX_NAME_CHARS, MAX_POOL_FILE_BYTES
from autoscaler.plugins.settings import ManagerSettings, read_manager
from autoscaler.rpc.endpoints import read_advertise

_SYNTAX_HINTS = (
    ("[\u00a0\u202f]", "use an ordinary space, not a no-break one"),
    ("[\u2018\u2019\u201c\u201d]", "use straight quotes, not curly ones"),
    (r"=\s*[\d.]+\s*[A-Za-z]", 'put a value with a unit in quotes, like "512MiB"'),
    (r"=\s*(True|False)\b", "write true or false in lower case"),
    (r"=\s*[A-Za-z/]", "put text in quotes"),
)
_TOP_KEYS = {"advertise": "at the top of the file"}


@dataclass(frozen=True)
class PoolFile:
    """A pool file's contents, validated as far as is possible without a manager."""

    path: Path
    name: str
    profiles: Mapping[str, Profile]
    manager: Mapping[str, Any]
    advertise: str | None = None


def read_pool_file(path: str | os.PathLike[str], *, complete: bool = True) -> PoolFile:
    """Unless `complete`, the profiles are not resolved, since the caller may add what they lack."""
    path = Path(path)
    with parsers.located(str(path)):
        document = _document(path)
        manager, manager_settings = _manager(document, path)
        profiles = {}
        misplaced = dict.fromkeys(manager_settings.known_keys, "under [manager]") | _TOP_KEYS
        for name, table in document.get("profiles", {}).items():
            with parsers.located("profiles"):
                parsers.name(name)
            settings = parsers.read_table(table, PROFILE_READERS, f"profiles.{name}", misplaced)
            profiles[name] = anchored(Profile(**_anchored(settings, ("cwd",), path)), path.parent)
        if complete:
            resolve(profiles)
        name = document.get("name") or re.sub(r"[^\w -]+", "_", path.stem)[:MAX_NAME_CHARS] or "pool"
        return PoolFile(path, name, profiles, manager, document.get("advertise"))


def read_manager_table(path: Path) -> dict[str, Any]:
    """Reads only the `[manager]` table, for a standalone manager, whose file needs no profiles."""
    with parsers.located(str(path)):
        return _manager(_document(path), path)[0]


def _document(path: Path) -> dict[str, Any]:
    readers = {"name": parsers.label, "advertise": read_advertise, "manager": _table, "profiles": _table}
    return parsers.read_table(_parse(_decode(_read(path))), readers, "", dict.fromkeys(PROFILE_READERS, "in a profile"))


def _manager(document: Mapping[str, Any], path: Path) -> tuple[dict[str, Any], ManagerSettings]:
    """Returns the `[manager]` table with its paths made absolute, and its settings as they were written."""
    table = document.get("manager", {})
    settings = read_manager(table)
    return _anchored(table, settings.path_keys, path), settings


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_POOL_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"cannot be read: {error.strerror}") from None
    if len(content) > MAX_POOL_FILE_BYTES:
        raise InvalidInput(f"larger than the limit of {MAX_POOL_FILE_BYTES:,} bytes", Reason.LIMIT_EXCEEDED)
    return content


def _decode(content: bytes) -> str:
    try:
        return re.sub(r"\r+\n|\r", "\n", decode_text(content))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"line {line} is not UTF-8; save the file as UTF-8") from None


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InvalidInput("not valid TOML: it is nested too deeply") from None
    except ValueError as error:
        raise InvalidInput(f"not valid TOML: {error}{_hint(text, str(error))}") from None


def _hint(text: str, error: str) -> str:
    """Returns advice on a TOML syntax error. It names the key but not the value, which may be a secret."""
    position = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(position[1]) - 1 if position else -1][:1000]
    key = re.match(r"\s*([\w.-]{1,100})\s*=", line)
    advice = next((advice for pattern, advice in _SYNTAX_HINTS if re.search(pattern, line)), None)
    return (f"; see the key {key[1]!r}" if key else "") + (f"; {advice}" if advice else "")


def _table(value: object) -> object:
    if not isinstance(value, dict):
        raise InvalidInput("must be a table, written as a [section]")
    return value


def _anchored(table: Mapping[str, Any], keys: Sequence[str], path: Path) -> dict[str, Any]:
    """Resolves the paths under `keys` against the file's folder, so that the current folder does not matter."""
    folder = path.absolute().parent
    return {
        key: str(folder / os.path.expanduser(str(value)))
        if key in keys and value and not isinstance(value, Mapping)
        else value
        for key, value in table.items()
    }


def anchored(profile: Profile, folder: Path) -> Profile:
    """Returns the profile with the paths in its `files` and `archives` resolved against `folder`."""

    def anchor(entry: str) -> str:
        return entry if is_url(entry) else str((folder / os.path.expanduser(entry)).absolute())

    changes: dict[str, Any] = {key: tuple(map(anchor, entries)) for key in KEYS if (entries := getattr(profile, key))}
    return replace(profile, **changes) if changes else profile


def resolve_here(profiles: Mapping[str, Profile]) -> dict[str, InitialProfile]:
    """Resolves profiles that were given in code, whose relative paths start from the current folder."""
    if isinstance(profiles, Mapping):
        profiles = {
            name: anchored(each, Path()) if isinstance(each, Profile) else each for name, each in profiles.items()
        }
    return resolve(profiles)


def check_sources(definitions: Mapping[str, InitialProfile], manager: ManagerSettings) -> None:
    """Raises if a profile's `files` or `archives` cannot be read.

    Nothing is checked for a remote manager, which reads them on its own machine.
    """
    if isinstance(manager.backend, Endpoint):
        return
    for name, definition in definitions.items():
        for shipment in definition.spec.shipments():
            with parsers.at_key(f"profiles.{name}", KEYS[shipment.archive]):
                if not is_url(shipment.source):
                    _check_file(shipment.source)
                elif manager.runs_here:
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

"""Parses a profile's `files` and `archives`. Each entry is held as SOURCE#NAME."""

from __future__ import annotations

import re
from collections.abc import Iterable
from urllib.parse import unquote

from autoscaler.config import parsers
from autoscaler.model.errors import InvalidInput, Reason, quoted
from autoscaler.model.limits import MAX_SHIPMENTS
from autoscaler.model.protocol import Shipment

KEYS = ("files", "archives")
_ARCHIVE_ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz")
_LONGEST_NAME_BYTES = 255
_LONGEST_SOURCE = 4096
# YARN writes names into a shell script, and has files of its own with the reserved names in a container's folder.
_NAME = re.compile(r"[\w.+@=,~() -]+")
_RESERVED_NAME = re.compile(r"\.\.?|tmp|container_tokens|(launch_container|default_container_executor\w*)\.sh")


def is_url(source: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", source))


def read_files(value: object) -> tuple[str, ...]:
    return _read(value, archive=False)


def read_archives(value: object) -> tuple[str, ...]:
    return _read(value, archive=True)


def parse_shipment(entry: str, *, archive: bool) -> Shipment:
    source, mark, name = entry.rpartition("#")
    if not mark:
        source, name = entry, entry.rstrip("/").rpartition("/")[2]
    if local := re.fullmatch(r"file:(?://(?:localhost)?)?(/(?!/).*)", source, re.IGNORECASE):
        source, name = unquote(local[1]), name if mark else unquote(name)
    return Shipment(source, name, archive)


def check_together(shipments: Iterable[Shipment], cwd: str, path: str) -> None:
    """Refuses shipments that could not share one working folder. Error messages begin with `path`."""
    sources: dict[str, str] = {}
    for shipment in shipments:
        if cwd:
            raise parsers.InvalidKey(
                path,
                "cwd",
                "cannot be combined with files or archives, since a worker then starts in a folder of "
                'its own; leave it out, or set it to "" if a basis has one',
            )
        with parsers.at_key(path, KEYS[shipment.archive]):
            _check(shipment)
            if not (shipment.source.startswith("/") or is_url(shipment.source)):
                raise InvalidInput(f"{quoted(shipment.source, 200)} must be an absolute path or a URL here")
            if shipment.name in sources:
                raise InvalidInput(
                    f"{quoted(sources[shipment.name], 200)} and {quoted(shipment.source, 200)} would both be called "
                    f"{quoted(shipment.name)}; rename one with PATH#NAME"
                )
        sources[shipment.name] = shipment.source


def _read(value: object, *, archive: bool) -> tuple[str, ...]:
    if isinstance(value, str):  # Comma-separated, as in an overlay or in Hadoop's and Spark's flags.
        value = [each.strip() for each in value.split(",") if each.strip()]
    elif hasattr(value, "__fspath__"):
        value = [value]
    if not isinstance(value, list | tuple):
        raise InvalidInput(f"must be a list of PATH or PATH#NAME, not {type(value).__name__}")
    if len(value) > MAX_SHIPMENTS:
        raise InvalidInput(f"more than the limit of {MAX_SHIPMENTS:,}", Reason.LIMIT_EXCEEDED)
    shipments = [parse_shipment(parsers.text(each), archive=archive) for each in value]
    for shipment in shipments:
        _check(shipment)
    return tuple(f"{each.source}#{each.name}" for each in shipments)


def _check(shipment: Shipment) -> None:
    source, name = parsers.text(shipment.source), parsers.text(shipment.name)
    if not 0 < len(source) <= _LONGEST_SOURCE:
        raise InvalidInput(f"a path must have 1 to {_LONGEST_SOURCE:,} characters")
    if _RESERVED_NAME.fullmatch(name):
        raise InvalidInput(f"the name {quoted(name)} is reserved in a worker's folder; give another with PATH#NAME")
    if not _NAME.fullmatch(name) or len(name.encode()) > _LONGEST_NAME_BYTES:
        raise InvalidInput(
            f"{quoted(name)} cannot be a name in a worker's folder; give one with PATH#NAME, "
            f"of up to {_LONGEST_NAME_BYTES} bytes of letters, digits, spaces and ._+@=,~()-"
        )
    if shipment.archive and not source.lower().endswith(_ARCHIVE_ENDINGS):
        raise InvalidInput(f"{quoted(source, 200)} must end in one of {', '.join(_ARCHIVE_ENDINGS)}")

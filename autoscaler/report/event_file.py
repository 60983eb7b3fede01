"""Reads the events that `autoscaler events --json` wrote."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args, get_type_hints

from autoscaler._util.text import decode_text
from autoscaler.model.errors import InvalidInput, Reason, quoted
from autoscaler.model.events import Event, EventKind

MAX_FILE_BYTES = 256 * 2**20
_LARGEST_NUMBER = 2**63
_LATEST_TIME = 1e11
_REQUIRED = ("sequence", "time", "kind", "message")
_TYPES = {name: (get_args(hint) or (hint,))[0] for name, hint in get_type_hints(Event).items()}
"""The type of each field of `Event`, without its `| None`."""
_EXPECTED = {str: "text", bool: "true or false", int: "a whole number in range", float: "epoch seconds"}
# Skipped between records, so that a JSON array or pretty-printed objects read like JSON Lines.
_SEPARATORS = re.compile(r"[\s,\[\]\ufeff]*")
_SQLITE_HEADER = b"SQLite format 3"
_HOW_TO_SAVE = "save events with: autoscaler events --json > FILE"


def read_event_file(path: Path) -> list[Event]:
    """Returns a file's events in sequence order, without duplicates, so that overlapping saves can be concatenated."""
    text, events = _text(path), dict[int, Event]()
    for position, record in _records(text, path):
        try:
            event = _event(record)
            if event.kind != EventKind.GAP and events.setdefault(event.sequence, event) != event:
                raise InvalidInput(f"two different events have the sequence {event.sequence}; is it two runs?")
        except InvalidInput as error:
            line = text.count("\n", 0, position) + 1
            raise InvalidInput(f"{path}: line {line}: {error}") from None
    if not events:
        raise InvalidInput(f"{path}: it has no events; {_HOW_TO_SAVE}")
    return [events[sequence] for sequence in sorted(events)]


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            limit = f"{MAX_FILE_BYTES // 2**20} MiB"
            raise InvalidInput(f"{path}: it is over the limit of {limit}; keep its last lines", Reason.LIMIT_EXCEEDED)
        return decode_text(content)
    except IsADirectoryError:
        raise InvalidInput(f"{path}: it is a folder; give a state folder with --state-dir") from None
    except OSError as error:
        raise InvalidInput(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        if content.startswith(_SQLITE_HEADER):
            raise InvalidInput(f"{path}: it is a database; give its folder with --state-dir") from None
        raise InvalidInput(f"{path}: it is not UTF-8 text; {_HOW_TO_SAVE}") from None


def _records(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Yields each JSON value in the text, with its offset."""
    decoder, position = json.JSONDecoder(), 0
    while (gap := _SEPARATORS.match(text, position)) and (position := gap.end()) < len(text):
        try:
            record, end = decoder.raw_decode(text, position)
        except (ValueError, RecursionError):
            line = text.count("\n", 0, position) + 1
            is_last = line > 1 and "\n" not in text[position:].rstrip()
            advice = "if it was cut short, delete that line" if is_last else _HOW_TO_SAVE
            raise InvalidInput(f"{path}: line {line}: this is not JSON; {advice}") from None
        yield position, record
        position = end


def _event(record: Any) -> Event:
    """Validates a record as an `Event`. Unknown fields, which a later version may add, are ignored."""
    if not isinstance(record, dict):
        raise InvalidInput(f"this is not an event; {_HOW_TO_SAVE}")
    if "outcome" in record and "profiles" in record:
        raise InvalidInput("this is a run's summary, which has no timeline; use: autoscaler run --report FILE")
    values = {key: _restore_int(key, value) for key, value in record.items() if key in _TYPES and value is not None}
    if missing := [key for key in _REQUIRED if key not in values]:
        raise InvalidInput(f"this is not an event, since it has no {missing[0]}; {_HOW_TO_SAVE}")
    for key, value in values.items():
        if not _is_valid(key, value):
            raise InvalidInput(f"{key}: must be {_EXPECTED[_TYPES[key]]}, not {quoted(value)}")
    return Event(**values)


def _restore_int(key: str, value: Any) -> Any:
    """Turns 4.0 back into 4: a data frame saves integers as floats in a column that has missing values."""
    return int(value) if _TYPES[key] is int and type(value) is float and value.is_integer() else value


def _is_valid(key: str, value: Any) -> bool:
    expected = _TYPES[key]
    if expected is float:
        return type(value) in (int, float) and 0 <= value < _LATEST_TIME
    if expected is int:
        least = {"sequence": 1, "exit_status": -_LARGEST_NUMBER}.get(key, 0)
        return type(value) is int and least <= value < _LARGEST_NUMBER
    return type(value) is expected

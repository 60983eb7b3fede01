"""Finds a trace file's delimiter, header and rows, allowing for the ways in which spreadsheets save CSV."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from autoscaler._util.text import decode_text
from autoscaler.model.errors import InvalidInput, Reason, quoted

MAX_BYTES = 512 * 1024 * 1024
MAX_LINES = 2_000_000
_LINES_BEFORE_HEADER = 50
_LONGEST_HEADER = 64 * 1024
_UNIT_IN_HEADING = re.compile(r"(.+?)_(?:in_)?(ms|s|secs?|seconds|mins?|minutes|h|hours|days|b|bytes|[kmgt]i?b)")
_KNOWN_COLUMNS = {"submit", "duration", "memory", "profile", "realtime", "peak_rss"}
_SYNONYMS = {
    "submitted": "submit",
    "submit_time": "submit",
    "arrival": "submit",
    "runtime": "duration",
    "peak_memory": "memory",
}


@dataclass(frozen=True, slots=True)
class Column:
    position: int
    unit: str
    """The unit that the heading names, as in `memory (GiB)` or `duration_ms`; empty if it names none."""


@dataclass(frozen=True, slots=True)
class Table:
    columns: dict[str, Column]
    header: list[str]
    delimiter: str
    rows: Iterator[tuple[int, list[str]]]
    """Each row's cells, with the number of the line on which it starts."""


def read_table(path: Path) -> Table:
    """Reads a delimited file. Its header is the first line that names at least two known columns."""
    text = _text(path)
    lines = io.StringIO(text)
    for number, line in enumerate(islice(lines, _LINES_BEFORE_HEADER), start=1):
        for delimiter in ",;\t|":
            header = next(csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True), [])
            names = {_heading(cell)[0] for cell in header}
            if len(names & _KNOWN_COLUMNS) > 1:
                return Table(_columns(header), header, delimiter, _rows(lines, delimiter, number))
    first = text.lstrip()[:200].partition("\n")[0]
    found = f"it begins {quoted(first)}" if first else "it is empty"
    raise InvalidInput(
        f"has no header in its first {_LINES_BEFORE_HEADER} lines ({found}); "
        "it needs the columns submit, duration and memory, or Nextflow's submit, realtime and peak_rss"
    )


def _text(path: Path) -> str:
    too_large = InvalidInput(f"larger than the limit of {MAX_BYTES // 2**20} MiB", Reason.LIMIT_EXCEEDED)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise too_large
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)  # Bounded, since `stat` gives no size for a pipe.
    except OSError as error:
        raise InvalidInput(f"cannot be read: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise too_large
    text = decode_text(content, "backslashreplace")
    if "\0" in text[:1000]:
        raise InvalidInput("holds a NUL byte, so it is not text; unpack it, or save it as CSV in UTF-8")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > MAX_LINES:
        raise InvalidInput(f"longer than the limit of {MAX_LINES:,} lines", Reason.LIMIT_EXCEEDED)
    return unicodedata.normalize("NFKC", text)  # No-break spaces and full-width digits become plain ones.


def _heading(cell: str) -> tuple[str, str]:
    """Returns a heading's canonical column name and its unit."""
    name, unit = "_".join(re.findall(r"[\w%]+", cell[:200].lower())), ""
    if match := _UNIT_IN_HEADING.fullmatch(name):
        name, unit = match.groups()
    return _SYNONYMS.get(name, name), unit


def _columns(header: list[str]) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for position, cell in enumerate(header):
        name, unit = _heading(cell)
        if name in columns and name in _KNOWN_COLUMNS:
            first = header[columns[name].position]
            raise InvalidInput(f"the columns {quoted(first)} and {quoted(cell)} both give {name}; rename one")
        columns.setdefault(name, Column(position, unit))
    return columns


def _rows(lines: Iterator[str], delimiter: str, header_line: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = header_line + 1
    try:
        for row in reader:
            yield line, row
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InvalidInput(f"line {line}: {error}; is a quote left open?") from None

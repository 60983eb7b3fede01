"""Parses a trace's numbers, durations and sizes, with a point or a comma as the decimal mark."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from functools import lru_cache

from autoscaler.config.units import format_size, parse_duration, parse_size
from autoscaler.model.errors import InvalidInput, quoted
from autoscaler.model.limits import MAX_MEMORY_MB, MAX_SECONDS

_MAX_CELL_CHARS = 64
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d|\s*[a-zA-Z]+\s*\d))")
_MARKED = re.compile(r"\d*(?:[.,]\d+)+")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])(?:\d{2,3}\1)*\d{3}")
_NUMBER_AND_UNIT = re.compile(r"\+?((?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*([a-zA-Z]*)", re.ASCII)
_CLOCK = re.compile(r"(?:(\d+) days?,? )?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)", re.ASCII)
_ALREADY_PLAIN = re.compile(r"(?:\d++(?:\.\d++)? ?[a-zA-Z]++ ?)++")
_OTHER_MARK = {".": ",", ",": "."}

# Cached, because durations such as "3m 2s" are slow to parse and often repeat.
_duration = lru_cache(maxsize=8192)(parse_duration)


class Ambiguous(InvalidInput):
    """A value has two possible readings. The whole file is refused, since skipping such rows would bias the replay."""


def _implied_mark(number: str) -> str:
    """Returns the decimal mark that a number's punctuation implies, or an empty string for one like 1,234."""
    last = number[max(number.rfind("."), number.rfind(","))]
    if not _GROUPED.fullmatch(number):
        return last
    return _OTHER_MARK[last] if number.count(last) > 1 else ""


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Returns the decimal marks that at least one cell unambiguously uses."""
    marked = [
        cell for cell in cells if ("." in cell or "," in cell) and len(cell) <= _MAX_CELL_CHARS and ":" not in cell
    ]
    marks = set()
    for mark, other in _OTHER_MARK.items():
        candidates = (cell for cell in marked if mark in cell or cell.count(other) > 1)
        if any(_implied_mark(number) == mark for cell in candidates for number in _MARKED.findall(cell)):
            marks.add(mark)
    return marks


class Quantities:
    """Parses the numeric cells of one trace."""

    def __init__(self, decimal_mark: str) -> None:
        """If `decimal_mark` is empty, a number such as 1,234 raises `Ambiguous`."""
        self._mark = decimal_mark
        self._seconds_per_unit: dict[str, float] = {}
        self._mb_per_unit: dict[str, float] = {}

    def normalize(self, cell: str) -> str:
        """Rewrites a cell's numbers with a decimal point and no thousands separators."""
        if len(cell) > _MAX_CELL_CHARS:
            raise InvalidInput(f"{quoted(cell, 30)} is longer than the limit of {_MAX_CELL_CHARS} characters")
        if cell.isdecimal() or (self._mark == "." and cell.replace(".", "", 1).isdecimal()):
            return cell
        if self._mark == "." and _ALREADY_PLAIN.fullmatch(cell):
            return cell
        return _MARKED.sub(self._normalize_number, _SPACED_THOUSANDS.sub("", cell))

    def _normalize_number(self, match: re.Match[str]) -> str:
        number = match[0]
        mark = _implied_mark(number) or self._mark
        if not mark:
            raise Ambiguous(
                f"{quoted(number)} may have decimals or thousands; say which with --decimal-mark point or comma"
            )
        whole, point, decimals = number.partition(mark)
        if _GROUPED.fullmatch(whole):
            whole = whole.replace(_OTHER_MARK[mark], "")
        return f"{whole}.{decimals}" if point else whole

    def seconds(self, cell: str, bare_unit: str, most: float = MAX_SECONDS) -> float:
        """Parses a duration. `bare_unit` is the unit of a number that has none."""
        text = self.normalize(cell)
        try:
            if match := _NUMBER_AND_UNIT.fullmatch(text):
                unit = match[2] or bare_unit
                if unit not in self._seconds_per_unit:
                    self._seconds_per_unit[unit] = parse_duration("1" + unit)
                seconds = float(match[1]) * self._seconds_per_unit[unit]
            elif clock := _CLOCK.fullmatch(text):
                seconds = ((int(clock[1] or 0) * 24 + int(clock[2])) * 60 + int(clock[3])) * 60 + float(clock[4])
            else:
                seconds = _duration(text)
        except InvalidInput:
            raise InvalidInput(f"{quoted(cell)} is not a duration like 90, 1.5s, 3m 2s or 0:03:02") from None
        if seconds > most:
            raise InvalidInput(f"{quoted(cell)} is beyond the limit of ten years")
        return seconds

    def size_mb(self, cell: str, bare_unit: str) -> float:
        """Parses a size into MiB. Unlike a memory setting, a measurement may be under 1 MiB, and is not rounded."""
        match = _NUMBER_AND_UNIT.fullmatch(self.normalize(cell))
        size = float(match[1]) * self._unit_mb(match[2] or bare_unit) if match else math.nan
        if math.isnan(size):
            raise InvalidInput(f"{quoted(cell)} is not a size like 512, 512MiB or 1.2 GB")
        if size > MAX_MEMORY_MB:
            raise InvalidInput(f"{quoted(cell)} is above the limit of {format_size(MAX_MEMORY_MB)}")
        return size

    def _unit_mb(self, unit: str) -> float:
        if unit not in self._mb_per_unit:
            # `parse_size` returns whole MiB, so parse 2**20 of a small unit and divide.
            count = 2**20 if unit[0] in "bBkK" else 1
            try:
                self._mb_per_unit[unit] = parse_size(f"{count}{unit}") / count
            except InvalidInput:
                return math.nan
        return self._mb_per_unit[unit]

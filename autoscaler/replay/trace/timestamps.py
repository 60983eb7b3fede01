"""Parses a trace's submit times, which may be offsets, epoch numbers or dates."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime

from autoscaler.model.errors import InvalidInput, Reason, quoted
from autoscaler.replay.trace.quantities import Ambiguous, Quantities

_MAX_CELL_CHARS = 64
_MAX_DAYS = 3660
_DATED = re.compile(r"\d[/-]\d|\d\.\d+\.(?:\d{4}|\d\d\b)|(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)")
_DAY_AND_TIME = re.compile(
    r"(.+?)(?:[T_,\s]+(\d\d?):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?\s*([AP]M)?\s*(?:Z|UTC|GMT)?([+-]\d\d:?(?:\d\d)?)?)?",
    re.IGNORECASE,
)
_UNAMBIGUOUS_FORMS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")
_DAY_FIRST = ("%d %m %Y", "%d %m %y")
_MONTH_FIRST = ("%m %d %Y", "%m %d %y")
_ROUNDED = re.compile(r"\d(?:[.,](\d+))?[eE]\+?(\d\d)")
_DAY_NUMBER = re.compile(r"[45]\d{4}(?:[.,](\d+))?")
_MIN_EPOCH_MS = 1e11
"""Numbers from here up are epoch milliseconds: as seconds this is the year 5138, and as milliseconds 1973."""


def is_date(cell: str) -> bool:
    return not cell.replace(".", "", 1).isdecimal() and len(cell) <= _MAX_CELL_CHARS and bool(_DATED.search(cell))


def are_day_numbers(cells: Iterable[str]) -> bool:
    """Returns whether the cells look like spreadsheet serial dates (days since 1900) in this century."""
    decimals = 0
    for cell in cells:
        if not (match := _DAY_NUMBER.fullmatch(cell)):
            return False
        decimals = max(decimals, len(match[1] or ""))
    return decimals > 3


class Timestamps:
    """Parses the submit column of one trace into seconds."""

    def __init__(self, dates: Iterable[str], quantities: Quantities, bare_unit: str) -> None:
        """Takes all the column's dates, since one such as 23/10/2025 shows whether day or month comes first."""
        self._quantities = quantities
        self._bare_unit = bare_unit
        days = {match[1] for cell in dates if (match := _DAY_AND_TIME.fullmatch(cell))}
        if len(days) > _MAX_DAYS:
            raise InvalidInput(
                f"submit: names more days than the limit of ten years has, such as {quoted(min(days))}; "
                "write dates like 2025-10-23 16:18:00",
                Reason.LIMIT_EXCEEDED,
            )
        day_first, month_first = _midnights(days, _DAY_FIRST), _midnights(days, _MONTH_FIRST)
        self._midnights = max(day_first, month_first, key=len)
        self._ambiguous_days: set[str] = set()
        if len(day_first) == len(month_first) and not all("." in day for day in day_first):
            # Only the gaps between tasks matter, so two readings that differ by a constant shift are equivalent.
            shifts = {day: day_first[day] - month_first.get(day, math.nan) for day in day_first}
            if len(set(shifts.values())) > 1:
                self._ambiguous_days = {day for day, shift in shifts.items() if shift}

    def seconds(self, cell: str) -> float:
        if is_date(cell):
            return self._date(cell)
        if (rounded := _ROUNDED.fullmatch(cell)) and int(rounded[2]) >= 9 > len(rounded[1] or ""):
            raise InvalidInput(f"{quoted(cell)} was rounded by a spreadsheet; save the column with all its digits")
        try:
            seconds = self._quantities.seconds(cell, self._bare_unit, most=1000 * _MIN_EPOCH_MS)
        except Ambiguous:
            raise
        except InvalidInput:
            raise InvalidInput(f"{quoted(cell)} is not a time like 90, 1m 30s or 2025-10-23 16:18:00") from None
        return seconds / 1000 if seconds >= _MIN_EPOCH_MS else seconds

    def _date(self, cell: str) -> float:
        match = _DAY_AND_TIME.fullmatch(cell)
        if match and match[1] in self._ambiguous_days:
            raise Ambiguous(f"{quoted(cell)} may have the day or the month first; write dates like 2025-10-23")
        if not match or match[1] not in self._midnights or int(match[2] or 0) > 23:
            raise InvalidInput(f"{quoted(cell)} is not a date like 2025-10-23 16:18:00")
        day, hours, minutes, seconds, half, zone = match.groups("")
        hour = int(hours or 0)
        if half:
            hour = hour % 12 + (12 if half.upper() == "PM" else 0)
        minute = hour * 60 + int(minutes or 0)
        if zone:
            minute -= int(zone[:3]) * 60 + int(zone[0] + (zone[3:].lstrip(":") or "0"))
        return self._midnights[day] + minute * 60 + float(seconds.replace(",", ".") or 0)


def _midnights(days: set[str], numeric_forms: tuple[str, ...]) -> dict[str, float]:
    """Returns the epoch time of midnight UTC for each day that parses."""
    midnights: dict[str, float] = {}
    for day in days:
        words = " ".join(re.findall(r"\w+", day))
        for form in (*_UNAMBIGUOUS_FORMS, *numeric_forms):
            with suppress(ValueError):
                midnights[day] = datetime.strptime(words, form).replace(tzinfo=UTC).timestamp()
                break
    return midnights

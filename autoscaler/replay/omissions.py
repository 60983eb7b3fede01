"""Counts what a replay leaves out, by reason."""

from __future__ import annotations

from dataclasses import dataclass, field

_LINES_SHOWN = 10


@dataclass(slots=True)
class Omission:
    """Rows that were left out, or tasks that did not finish, for one reason."""

    reason: str
    count: int = 0
    lines: list[int] = field(default_factory=list)
    """The trace's line numbers of the first few rows."""
    example: str = ""
    """What was wrong with the first row."""


class Omissions(dict[str, Omission]):
    """Omissions, grouped by reason."""

    def add(self, reason: str, line: int, example: str = "") -> None:
        if reason not in self:
            self[reason] = Omission(reason, example=example)
        self[reason].count += 1
        if len(self[reason].lines) < _LINES_SHOWN:
            self[reason].lines.append(line)


def describe(omission: Omission) -> str:
    """Formats an omission as one line, such as "2 with no memory (lines 4, 9)"."""
    lines = ", ".join(map(str, omission.lines)) + (", ..." if omission.count > len(omission.lines) else "")
    example = f": {omission.example}" if omission.example else ""
    return f"{omission.count:,} {omission.reason} (line{'s' * (omission.count > 1)} {lines}){example}"

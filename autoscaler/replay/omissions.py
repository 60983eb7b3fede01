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
    """The first few."""
    example: str = ""
    """What was wrong with the first."""


class Omissions(dict[str, Omission]):
    def add(self, reason: str, line: int, example: str = "") -> None:
        if reason not in self:
            self[reason] = Omission(reason, example=example)
        self[reason].count += 1
        if len(self[reason].lines) < _LINES_SHOWN:
            self[reason].lines.append(line)


def describe(omission: Omission) -> str:
    lines = ", ".join(map(str, omission.lines)) + (", ..." if omission.count > len(omission.lines) else "")
    example = f": {omission.example}" if omission.example else ""
    return f"{omission.count:,} {omission.reason} (line{'s' * (omission.count > 1)} {lines}){example}"

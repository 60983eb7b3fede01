"""Fits what a cluster says into a status or an error."""

from __future__ import annotations

LONGEST_MESSAGE = 1000


def one_line(text: str, longest: int = LONGEST_MESSAGE) -> str:
    return " ".join(text.split())[:longest]

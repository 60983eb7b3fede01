"""Makes any text fit to send."""

from __future__ import annotations

_GAP = b" [...] "
LONGEST_MESSAGE = 1000


def sendable(text: str) -> str:
    """A path need not be valid Unicode, but a message's text must."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def shortened(text: str, most_bytes: int) -> str:
    """Keeps both ends: the cause comes first, and the last lines of a worker's stderr last."""
    if len(text) <= most_bytes and text.isascii():
        return text
    data = text.encode(errors="replace")
    if len(data) > most_bytes:
        third = (most_bytes - len(_GAP)) // 3
        data = data[:third] + _GAP + data[-2 * third :]
    return data.decode(errors="ignore")


def one_line(text: str, longest: int = LONGEST_MESSAGE) -> str:
    return " ".join(text.split())[:longest]

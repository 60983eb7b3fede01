"""Decodes users' files, and makes any text safe to send or to show."""

from __future__ import annotations

import re

import webencodings

LONGEST_MESSAGE = 1000
_GAP = b" [...] "
# Control characters other than the tab, characters that reorder the text around them, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def decode_text(content: bytes, errors: str = "strict") -> str:
    """Decodes a file as UTF-8, or as UTF-16 if its byte order mark says so. The mark is dropped."""
    return webencodings.decode(content, webencodings.UTF8, errors)[0]


def escape_control_chars(text: str) -> str:
    """Returns the text as one line, with characters that could act on a terminal or a page written as escapes."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def sendable(text: str) -> str:
    """Replaces lone surrogates, which a path may hold but a protobuf string may not."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def shortened(text: str, most_bytes: int) -> str:
    """Cuts out the middle of a long message: the cause is at its start, and a worker's last words at its end."""
    if len(text) <= most_bytes and text.isascii():
        return text
    data = text.encode(errors="replace")
    if len(data) > most_bytes:
        third = (most_bytes - len(_GAP)) // 3
        data = data[:third] + _GAP + data[-2 * third :]
    return data.decode(errors="ignore")


def one_line(text: str, longest: int = LONGEST_MESSAGE) -> str:
    """Collapses whitespace, and keeps at most `longest` characters."""
    return " ".join(text.split())[:longest]

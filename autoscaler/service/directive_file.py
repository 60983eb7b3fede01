"""Reads one file of a directive folder: its name is the directive, and its content may be the overlay."""

from __future__ import annotations

import codecs
from pathlib import Path

from autoscaler.config.directive import Directive, OverlayNeeded
from autoscaler.model.errors import InvalidInput
from autoscaler.model.limits import MAX_DIRECTIVE_CHARS

_LARGEST_BYTES = 4 * MAX_DIRECTIVE_CHARS + 4


class Unfinished(InvalidInput):
    """The file may still be being written."""


def read_directive_file(path: Path) -> Directive:
    try:
        return Directive.parse(path.name)
    except OverlayNeeded:
        pass
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise Unfinished(f"the file cannot be read: {error.strerror}") from None
    if len(content) > _LARGEST_BYTES:
        raise InvalidInput(f"the overlay is longer than the limit of {MAX_DIRECTIVE_CHARS:,} characters")
    return Directive.parse(path.name, _decode(content))


def _decode(content: bytes) -> str:
    if not content:
        raise Unfinished("the file is empty, but the (...) in its name stands for its content")
    try:
        if len(content) >= 2 and int.from_bytes(content[:2]) == len(content) - 2:
            # Java's writeUTF encodes each half of a surrogate pair on its own.
            halves = content[2:].decode(errors="surrogatepass")
            return halves.encode("utf-16", errors="surrogatepass").decode("utf-16")
        if content[0] < ord("\t"):
            raise Unfinished("the file is not as long as its first two bytes say")
        return content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeError:
        raise InvalidInput("the file is not UTF-8; save it as UTF-8") from None

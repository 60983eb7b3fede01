"""Builds HTML. Every string is escaped unless it is `Markup`."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

from autoscaler._util.text import escape_control_chars


class Markup(str):
    """A string that is already HTML, and is not escaped again."""


def join(parts: Iterable[str]) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else _escaped(part) for part in parts))


def tag(name: str, /, *children: str, **attributes: str | float) -> Markup:
    """Builds an element. In attribute names, a trailing underscore is dropped and the others become hyphens."""
    pairs = "".join(f' {key.rstrip("_").replace("_", "-")}="{_value(value)}"' for key, value in attributes.items())
    return Markup(f"<{name}{pairs}>{join(children)}</{name}>")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], style: str) -> Markup:
    head = tag("tr", *(tag("th", each) for each in header))
    return tag("table", head, *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows), class_=style)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shortened(text: str, most: int) -> str:
    """Cuts the middle out of a long text. The end is kept because a worker's name ends in its index."""
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-(most // 2) :]}"


def _value(value: str | float) -> str:
    return _escaped(value) if isinstance(value, str) else f"{round(value, 1):g}"


def _escaped(text: str) -> str:
    """Escapes markup and control characters, but keeps line breaks."""
    return html.escape("\n".join(map(escape_control_chars, text.split("\n"))))

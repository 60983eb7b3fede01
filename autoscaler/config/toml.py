"""Parses TOML as people save it, within limits that keep a small file from costing much memory or time."""

from __future__ import annotations

import re
import tomllib
from typing import Any

from autoscaler._util.text import decode_text
from autoscaler.model.errors import InvalidInput, Reason, quoted
from autoscaler.model.limits import MAX_DOTS_IN_KEYS, MAX_INTEGER_DIGITS, MAX_KEY_CHARS, MAX_NESTING

_SYNTAX_HINTS = (
    ("[\u00a0\u202f]", "use an ordinary space, not a no-break one"),
    ("[\u2018\u2019\u201c\u201d]", "use straight quotes, not curly ones"),
    (r"=\s*[\d.]+\s*[A-Za-z]", 'put a value with a unit in quotes, like "512MiB"'),
    (r"=\s*(True|False)\b", "write true or false in lower case"),
    (r"=\s*[A-Za-z/]", "put text in quotes"),
)
# A closing quote is optional, so that an unfinished string is passed over once and left for the parser to refuse.
_COMMENT_OR_STRING = r"""(?sx)
    \#[^\n]*+
    | \"{3} (?: [^\\"]++ | \\. | "(?!"") )* "{0,5}
    | '{3} (?: [^']++ | '(?!'') )* '{0,5}
    | " (?: [^\\"\n]++ | \\. )* "?
    | ' [^'\n]*+ '?
"""
_DOTTED_KEY = r"(?<![\w-])[\w-]++(?:[ \t]*+\.[ \t]*+[\w-]++)+"
_TOO_LARGE = 10**MAX_INTEGER_DIGITS
_TOO_DEEP = f"nested more deeply than the limit of {MAX_NESTING} levels"


def parse_toml(content: bytes) -> dict[str, Any]:
    text = _decode(content)
    _check_dotted_keys(text)
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise InvalidInput(_TOO_DEEP, Reason.LIMIT_EXCEEDED) from None
    except ValueError as error:
        raise InvalidInput(f"not valid TOML: {error}{_hint(text, str(error))}") from None
    _check_value(document, MAX_NESTING)
    return document


def _decode(content: bytes) -> str:
    try:
        return re.sub(r"(?<!\r)\r++\n|\r", "\n", decode_text(content))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"line {line} is not UTF-8; save the file as UTF-8") from None


def _check_dotted_keys(text: str) -> None:
    """Runs before the parser, whose time and memory grow with the square of the number of parts in a key."""
    bare = re.sub(_COMMENT_OR_STRING, lambda match: "_" + "\n" * match[0].count("\n"), text)
    total = 0
    for key in re.finditer(_DOTTED_KEY, bare):
        dots = key[0].count(".")
        if dots >= MAX_NESTING:
            line = bare.count("\n", 0, key.start()) + 1
            raise InvalidInput(f"the key at line {line} is {_TOO_DEEP}", Reason.LIMIT_EXCEEDED)
        total += dots
    if total > MAX_DOTS_IN_KEYS:
        message = f"its keys and numbers have more than the limit of {MAX_DOTS_IN_KEYS:,} dots"
        raise InvalidInput(message, Reason.LIMIT_EXCEEDED)


def _check_value(value: object, levels_left: int) -> None:
    if isinstance(value, int) and abs(value) >= _TOO_LARGE:
        raise InvalidInput(f"a number has more than the limit of {MAX_INTEGER_DIGITS} digits", Reason.LIMIT_EXCEEDED)
    if not isinstance(value, dict | list):
        return
    if value and not levels_left:
        raise InvalidInput(_TOO_DEEP, Reason.LIMIT_EXCEEDED)
    if isinstance(value, dict) and len(longest := max(value, key=len, default="")) > MAX_KEY_CHARS:
        message = f"the key {quoted(longest)} is longer than the limit of {MAX_KEY_CHARS:,} characters"
        raise InvalidInput(message, Reason.LIMIT_EXCEEDED)
    for item in value.values() if isinstance(value, dict) else value:
        _check_value(item, levels_left - 1)


def _hint(text: str, error: str) -> str:
    """Returns advice on a TOML syntax error. It names the key but not the value, which may be a secret."""
    position = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(position[1]) - 1 if position else -1][:1000]
    key = re.match(r"\s*([\w.-]{1,100})\s*=", line)
    advice = next((advice for pattern, advice in _SYNTAX_HINTS if re.search(pattern, line)), None)
    return (f"; see the key {key[1]!r}" if key else "") + (f"; {advice}" if advice else "")

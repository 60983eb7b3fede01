"""Users' regular expressions. They run on the `regex` package, since `re` cannot interrupt a slow match."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from autoscaler.model.errors import InvalidInput, Reason, quoted
from autoscaler.model.limits import MAX_POOL_PATTERNS

_SEARCH_SECONDS = 0.1
"""The processor time that all of a profile's patterns may take on one text."""
_MAX_UNROLLED_CHARS = 5000


@lru_cache(maxsize=MAX_POOL_PATTERNS)
def check_pattern(pattern: str) -> None:
    """Refuses a pattern that is malformed, too large to compile, or that matches any text."""
    import regex

    if re.search(r"(?<!\\)\(\?[a-zA-Z]*x", pattern):  # Its spaces and comments would hide repeats from the check below.
        raise InvalidInput(f"{quoted(pattern)} has the flag x, which is not supported")
    # Compiling writes out a repeat's least count, and once more if it has a range. After a group, that may multiply all
    # the rest.
    repeats = re.findall(r"(\)?)\{(\d+)(,?)", pattern.replace(")+", "){1,}"))
    counts = [(group, int(least) + bool(comma) or 1) for group, least, comma in repeats]
    length = len(pattern) + sum(count for group, count in counts if not group)
    if length * math.prod(count for group, count in counts if group) > _MAX_UNROLLED_CHARS:
        raise InvalidInput(
            f"{quoted(pattern)} with its repeat counts is over the limit of {_MAX_UNROLLED_CHARS:,} characters",
            Reason.LIMIT_EXCEEDED,
        )
    try:
        re.compile(pattern)  # The syntax is Python's, without the package's extensions.
        matches_anything = regex.search(pattern, "", timeout=_SEARCH_SECONDS)
    except (re.error, regex.error, OverflowError, RecursionError) as error:
        raise InvalidInput(f"{quoted(pattern)} is not a regular expression: {error}") from None
    except TimeoutError:
        raise InvalidInput(f"{quoted(pattern)} is too slow, even on empty text") from None
    if matches_anything:
        raise InvalidInput(f"{quoted(pattern)} matches empty text, and so would match every exit")


def last_match_end(patterns: Sequence[str], text: str) -> int | None:
    """Returns where the last match of any pattern ends. A pattern that runs out of time finds no further match."""
    import regex

    last = 0
    for pattern in patterns:
        with suppress(TimeoutError):
            for found in regex.finditer(pattern, text, regex.MULTILINE, timeout=_SEARCH_SECONDS / len(patterns)):
                last = max(last, found.end())
    return last or None

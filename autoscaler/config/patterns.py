"""Users' regular expressions. They run on the `regex` package, since `re` cannot interrupt a slow match."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from contextlib import suppress

from autoscaler.model.errors import InvalidInput, Reason, quoted

_SEARCH_SECONDS = 0.1
"""The processor time that all of a profile's patterns may take on one text."""
_MAX_REPEATS = 10_000


def check_pattern(pattern: str) -> None:
    """Refuses a pattern that is malformed, too large to compile, or that matches any text."""
    import regex

    # Compiling unrolls counted repeats, so nested ones multiply.
    if math.prod(int(count) or 1 for count in re.findall(r"\{\s*(\d+)", pattern)) > _MAX_REPEATS:
        raise InvalidInput(
            f"{quoted(pattern)} has repeat counts whose product is above the limit of {_MAX_REPEATS:,}",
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

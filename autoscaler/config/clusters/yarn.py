"""The `[manager]` keys of `kind = "yarn"`."""

from __future__ import annotations

from autoscaler.config import parsers
from autoscaler.model.errors import InvalidInput, quoted


def _yarn_tags(value: object) -> list[str]:
    """A list, or text with commas between them."""
    items = [each for each in value.split(",") if each.strip()] if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        raise InvalidInput(f"must be a list of tags, not {type(value).__name__}")
    tags = [parsers.label(parsers.text(each).strip()) for each in items]
    for tag in tags:
        if not tag.isascii():
            raise InvalidInput(f"{quoted(tag)} is not ASCII, as YARN's tags must be")
    return tags


READERS: dict[str, parsers.Reader] = {
    **dict.fromkeys(("application_name", "node_label"), parsers.label),
    **dict.fromkeys(("queue", "staging_dir", "principal", "keytab"), parsers.text),
    "tags": _yarn_tags,
}
PATH_KEYS = ("keytab",)

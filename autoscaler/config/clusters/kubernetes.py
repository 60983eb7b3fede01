"""The `[manager]` keys of `kind = "kubernetes"`."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

from autoscaler.config import parsers
from autoscaler.model.errors import InvalidInput, quoted


def _namespace(value: object) -> str:
    name = parsers.text(value).strip()
    if not re.fullmatch(r"([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?)?", name):
        raise InvalidInput(f"{quoted(value)} is not a namespace's name: up to 63 lower-case letters, digits and -")
    return name


def _pod_template(value: object) -> object:
    """A file's path, or the template itself."""
    if not isinstance(value, Mapping):
        return parsers.text(value)
    try:
        return json.loads(json.dumps(dict(value), allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        raise InvalidInput("may hold only tables, lists, text, numbers and booleans; put a date in quotes") from None


READERS: dict[str, parsers.Reader] = {
    "kubeconfig": parsers.text,
    "context": parsers.text,
    "namespace": _namespace,
    "image": parsers.image,
    "pod_template": _pod_template,
}
PATH_KEYS = ("kubeconfig", "pod_template")

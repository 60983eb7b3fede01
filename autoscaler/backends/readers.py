"""Readers for a plug-in's `[manager]` keys, which accept the same spellings as the built-in keys do.

`text`, `boolean`, `duration` (to seconds) and `size` (to MiB) are readers. `integer(least, most)` and
`choice(*options)` return one.
"""

from autoscaler.config.parsers import boolean, choice, integer, text
from autoscaler.config.units import parse_duration as duration
from autoscaler.config.units import parse_size as size

__all__ = ["boolean", "choice", "duration", "integer", "size", "text"]

"""The command that `map` runs, with its placeholders."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence

from autoscaler.model.sizes import fill_in_sizes, heap_mb

_PATH_PARTS: dict[bytes, Callable[[bytes], bytes]] = {
    b"{}": lambda path: path,
    b"{.}": lambda path: os.path.splitext(path)[0],
    b"{/}": lambda path: os.path.basename(path.rstrip(b"/")),
    b"{/.}": lambda path: os.path.splitext(os.path.basename(path.rstrip(b"/")))[0],
}
_NUMBER, _MEMORY, _HEAP = b"{#}", b"{memory_mb}", b"{heap_mb}"
_PLACEHOLDER = re.compile(b"|".join(map(re.escape, (*_PATH_PARTS, _NUMBER, _MEMORY, _HEAP))))


class Template:
    def __init__(self, arguments: Sequence[str], heap_fraction: float) -> None:
        self.command = b"\0".join(map(os.fsencode, arguments))
        """The arguments, separated by NUL. The input is the last one, if none has a placeholder for it."""
        if set(_PLACEHOLDER.findall(self.command)) <= {_MEMORY, _HEAP}:
            self.command += b"\0{}"
        self._heap_fraction = heap_fraction

    @property
    def has_fixed_program(self) -> bool:
        return not _PLACEHOLDER.search(self.command.partition(b"\0")[0])

    def expand(self, value: bytes, number: int, memory_mb: int) -> bytes:
        """Returns one input's arguments, separated by NUL. It takes one pass, so braces in the input stay text."""

        def replacement(match: re.Match[bytes]) -> bytes:
            if part := _PATH_PARTS.get(match[0]):
                return part(value)
            numbers = {_NUMBER: number, _MEMORY: memory_mb, _HEAP: heap_mb(memory_mb, self._heap_fraction)}
            return b"%d" % numbers[match[0]]

        return _PLACEHOLDER.sub(replacement, self.command)

    def variables(self, env_template: Mapping[str, str], memory_mb: int) -> list[bytes]:
        """Returns NAME=VALUE for each variable that follows the worker's size, which may change after its launch."""
        filled = [
            f"{name}={fill_in_sizes(value, memory_mb, self._heap_fraction)}".encode()
            for name, value in env_template.items()
        ]
        return [*filled, b"AUTOSCALER_MEMORY_MB=%d" % memory_mb]

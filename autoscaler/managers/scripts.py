"""Looks in a failed command's own files for a memory limit that follows the container's size.

From outside, such a program that fails on one large allocation looks like one whose heap is fixed.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress

_MOST_WORDS = 16
_LARGEST_FILE_BYTES = 1 << 20
_COMPUTED_LIMIT = rb"""(?x)
    (?: -Xmx | MaxHeapSize= | max[-_](?:old[-_]space|heap)[-_]size= | R_MAX_VSIZE= | ulimit\ (?:-[SH]\ )?-[SH]?[vd][ ]
      | --(?:as|data)= ) ["']? [$%{`+\ ] | RLIMIT_(?:AS|DATA) (?! ,\ *[(\[]\d )
    """


def has_sized_limit(command: Sequence[str], cwd: str = "") -> bool:
    """Whether the program, or a file among its first arguments, computes a limit and reads `AUTOSCALER_MEMORY_MB`."""
    arguments = command[:_MOST_WORDS]
    words = [*arguments, *" ".join(arguments).split()[:_MOST_WORDS]]  # An argument may be a shell's command line.
    paths = {os.path.join(cwd, word) for word in words} | {shutil.which(command[0]) or ""}
    return any(b"AUTOSCALER_MEMORY_MB" in text and re.search(_COMPUTED_LIMIT, text) for text in map(_content, paths))


def _content(path: str) -> bytes:
    with suppress(OSError):
        if os.path.isfile(path) and 0 < os.path.getsize(path) <= _LARGEST_FILE_BYTES:
            with open(path, "rb") as file:
                return file.read()
    return b""

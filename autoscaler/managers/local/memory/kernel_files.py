"""Reads and writes the small files of /proc and /sys, at a fraction of the cost of `open`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress

KIB = 1 << 10
MIB = 1 << 20


def read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(descriptor, 16 * KIB), b""))
    finally:
        os.close(descriptor)


def write(path: str, value: object) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)


def read_pids(path: str) -> list[int]:
    """Returns the pids that a file lists, or none if its process or cgroup has gone."""
    try:
        return [int(word) for word in read(path).split()]
    except OSError:
        return []


def with_descendants(pids: Iterable[int]) -> list[int]:
    found = list(pids)
    for pid in found:  # The list grows as descendants are found.
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                found += read_pids(f"/proc/{pid}/task/{thread}/children")
    return list(dict.fromkeys(found))


def number(text: bytes, name: bytes, default: int | None = None) -> int:
    """Returns the number on the line that starts with `name`. Include the separator in `name`, as in b"VmRSS:"."""
    _, found, rest = (b"\n" + text).partition(b"\n" + name)
    if found:
        return int(rest.split(maxsplit=1)[0])
    if default is None:
        raise OSError(f"the kernel does not report {name.decode().strip()}")
    return default

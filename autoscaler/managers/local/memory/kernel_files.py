"""Reads and writes the small files of /proc and /sys, at a fraction of the cost of `open`."""

from __future__ import annotations

import os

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


def number(text: bytes, name: bytes, default: int | None = None) -> int:
    """Returns the number on the line that starts with `name`. Include the separator in `name`, as in b"VmRSS:"."""
    _, found, rest = (b"\n" + text).partition(b"\n" + name)
    if found:
        return int(rest.split(maxsplit=1)[0])
    if default is None:
        raise OSError(f"the kernel does not report {name.decode().strip()}")
    return default

"""Keeps the end of a program's output, from which the core tells why it failed."""

from __future__ import annotations

import re

TAIL_BYTES = 2048
_KEPT_BYTES = 2 * TAIL_BYTES
_TRACE_START_BYTES, _TRACE_END_BYTES = 300, 700
_OMISSION = b"\t...\n"

# The patterns are compiled on first use, which a worker with little output and a clean exit never reaches.
_TRACE = rb"""(?mx) ^(?:(?:
    [ \t].*+ | \r?                          # Most runtimes indent their frames.
    | \#?\d++:?\ ++0x.*+                    # A native frame, as Node prints it.
    | [^\s:(]++\(.*+(?<=\))                 # A call in Go, and the other lines of its dump of every goroutine.
    | (?:goroutine\ \d|created\ by\ |runtime\ stack:|\.\.\.).*+
    | \w{2,6}+\ ++0x[0-9a-f]++              # A register.
)\n)++"""
_JVM_OUT_OF_MEMORY = (
    rb"((?:Terminating|Aborting) due to java\.lang\.OutOfMemoryError.*+"
    rb"|# There is insufficient memory for the Java Runtime Environment.*+(?!\n# Cannot create .*thread))"
    rb"(?:\n(?:#.*+)?)*+\Z"
)


class OutputTail:
    """The end of one stream, with the middle of each long stack trace left out.

    Most runtimes say why they die before their stack trace, and Go's can run to megabytes. So the last bytes alone
    would miss the reason, and keeping enough of them for every worker would cost too much.
    """

    __slots__ = ("_data",)

    def __init__(self) -> None:
        self._data = b""

    def add(self, data: bytes | bytearray) -> None:
        kept = self._data + data
        if len(kept) > _KEPT_BYTES + TAIL_BYTES:
            # Heavy output is rarely a stack trace, so its end is tried first.
            end = _shorten_traces(kept[-2 * _KEPT_BYTES :])
            kept = (end if len(end) > _KEPT_BYTES + TAIL_BYTES else _shorten_traces(kept))[-_KEPT_BYTES:]
        self._data = kept

    def __bytes__(self) -> bytes:
        return self._data if len(self._data) <= TAIL_BYTES else _shorten_traces(self._data)[-TAIL_BYTES:]


def last_words(stderr: OutputTail, stdout: OutputTail) -> bytes:
    """Returns the end of stderr, and then the line in which a JVM said on stdout that it ran out of memory, if any."""
    words = bytes(stderr)
    if said := re.search(_JVM_OUT_OF_MEMORY, bytes(stdout)):
        words = (words.rstrip(b"\n") + b"\n" + said[1] + b"\n").lstrip(b"\n")
    return words[-TAIL_BYTES:]


def _shorten_traces(output: bytes) -> bytes:
    return re.sub(_TRACE, _shortened_trace, output)


def _shortened_trace(match: re.Match[bytes]) -> bytes:
    trace = match[0]
    if len(trace) <= _TRACE_START_BYTES + len(_OMISSION) + _TRACE_END_BYTES:
        return trace
    start = trace[: trace.rfind(b"\n", 0, _TRACE_START_BYTES) + 1].partition(_OMISSION)[0]
    # A last line that is too long is cut, and keeps an indent so that it is still part of the trace.
    end = trace[-_TRACE_END_BYTES:].partition(b"\n")[2] or b"\t" + trace[1 - _TRACE_END_BYTES :]
    return start + _OMISSION + end.rpartition(_OMISSION)[2]

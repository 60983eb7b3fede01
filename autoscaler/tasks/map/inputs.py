"""Reads inputs, as bytes, from arguments, a file or a pipe."""

from __future__ import annotations

import os
import select
import stat
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import webencodings

from autoscaler.config.parsers import located
from autoscaler.model.errors import InvalidInput, Reason
from autoscaler.model.limits import MAX_INPUT_BYTES, MAX_INPUTS

_READ_BYTES = 256 * 1024


class Inputs(NamedTuple):
    values: Iterable[bytes]
    """Iterating may block, and raises `InvalidInput` at a bad input."""
    total: int | None
    """None for a stream, whose length is known only at its end."""


def from_arguments(arguments: Sequence[str]) -> Inputs:
    return Inputs(list(map(os.fsencode, arguments)), len(arguments))


def from_descriptor(descriptor: int, name: str, *, nul_separated: bool) -> Inputs:
    """Reads a regular file twice, so that a bad input is refused before any runs. Anything else is read as it comes."""
    read = partial(_batches, descriptor, name, nul_separated)
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISDIR(mode):
        raise InvalidInput(f"{name}: is a folder; give a file that lists the inputs, or name them after :::")
    if not stat.S_ISREG(mode):
        return Inputs(chain.from_iterable(read()), None)
    start = os.lseek(descriptor, 0, os.SEEK_CUR)
    total = sum(map(len, read()))
    length = os.lseek(descriptor, 0, os.SEEK_CUR) - start
    os.lseek(descriptor, start, os.SEEK_SET)
    # What is appended later is left out, since it may be this job's own output.
    return Inputs(_exactly(total, read(length), name), total)


def _exactly(total: int, batches: Iterator[list[bytes]], name: str) -> Iterator[bytes]:
    """Raises if a file no longer holds `total` inputs, since the job would succeed without having run them all."""
    count = 0
    for batch in batches:
        count += len(batch)
        if count > total:
            break
        yield from batch
    if count != total:
        raise InvalidInput(f"{name}: was changed while its inputs were being read")


def _batches(descriptor: int, name: str, nul_separated: bool, length: int | None = None) -> Iterator[list[bytes]]:
    chunks, count = _chunks(descriptor, length), 0
    with located(name):
        for batch in _records(chunks, b"\0") if nul_separated else _lines(chunks):
            if max(map(len, batch), default=0) > MAX_INPUT_BYTES or b"\0" in b"".join(batch):
                _refuse_bad_input(batch, count, nul_separated)
            count += len(batch)
            if count > MAX_INPUTS:
                raise InvalidInput(f"has more than the limit of {MAX_INPUTS:,} inputs", Reason.LIMIT_EXCEEDED)
            yield batch


def _refuse_bad_input(batch: list[bytes], earlier: int, nul_separated: bool) -> None:
    for number, value in enumerate(batch, earlier + 1):
        if b"\0" in value:
            raise InvalidInput(f"input {number} holds a NUL byte, which no argument can; if NUL separates them, add -0")
        if len(value) > MAX_INPUT_BYTES:
            hint = "; if each is a line, leave out -0" if nul_separated and b"\n" in value else ""
            message = f"input {number} is longer than the limit of {MAX_INPUT_BYTES:,} bytes{hint}"
            raise InvalidInput(message, Reason.LIMIT_EXCEEDED)


def _chunks(descriptor: int, length: int | None) -> Iterator[bytes]:
    while True:
        try:
            chunk = os.read(descriptor, _READ_BYTES if length is None else min(length, _READ_BYTES))
        except BlockingIOError:  # Another program has made the pipe or terminal non-blocking.
            select.select([descriptor], [], [])
            continue
        except OSError as error:
            raise InvalidInput(f"cannot be read: {error.strerror}") from None
        if not chunk:
            return
        length = None if length is None else length - len(chunk)
        yield chunk


def _records(chunks: Iterator[bytes], separator: bytes) -> Iterator[list[bytes]]:
    """Yields the records that each chunk completes. One that outgrows the limit ends the stream, cut short."""
    rest = b""
    for chunk in chunks:
        *records, rest = (rest + chunk).split(separator)
        yield records
        if len(rest) > MAX_INPUT_BYTES:
            break
    if rest:
        yield [rest]


def _lines(chunks: Iterator[bytes]) -> Iterator[list[bytes]]:
    """Yields lines that are not blank. CRLF therefore needs no handling beyond that of CR."""
    for batch in _records((chunk.replace(b"\r", b"\n") for chunk in _as_utf8(chunks)), b"\n"):
        yield [line for line in batch if line.strip() or len(line) > MAX_INPUT_BYTES]


def _as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Drops a byte order mark, and converts the UTF-16 that one announces. All other bytes pass unchanged."""
    first = next(chunks, b"")
    if first[1:] == b"\n":  # The decoder waits for three bytes, which would hold back a pipe's one-character input.
        first += b"\n"
    try:
        for text in webencodings.iter_decode(chain([first], chunks), webencodings.UTF8, "surrogateescape")[0]:
            yield text.encode(errors="surrogateescape")
    except UnicodeDecodeError:
        raise InvalidInput("begins like UTF-16, but is not; save it as UTF-8") from None

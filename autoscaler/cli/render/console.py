"""The stdout and stderr of `autoscaler map`: commands' output, notes, and a status line on a terminal."""

from __future__ import annotations

import codecs
import os
import re
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress

from autoscaler._util.text import escape_control_chars
from autoscaler.cli.render.streams import has_lost_reader, write_all

_ERASE_LINE = b"\r\x1b[K"
_DEFAULT_COLUMNS = 80


class Console:
    """Any thread may call it. It writes to the descriptors, so that nothing waits in a buffer."""

    def __init__(self, *, keep_stdout_clear: bool) -> None:
        """With `keep_stdout_clear`, commands' stdout goes to stderr."""
        self._stderr = sys.stderr.fileno()
        self._output_stream = sys.stderr if keep_stdout_clear else sys.stdout
        self._stdout = self._output_stream.fileno()
        self.is_terminal = os.isatty(self._stderr)
        self.shows_status = self.is_terminal and os.environ.get("TERM") not in ("dumb", "unknown")
        found = os.fstat(self._stdout)
        self._is_file = stat.S_ISREG(found.st_mode)
        self._streams_meet = os.path.samestat(found, os.fstat(self._stderr)) or os.isatty(self._stdout)
        self._stderr_lock = threading.Lock()
        self._has_status = False
        self._is_mid_line = False

    def write(self, chunks: Iterator[bytes], *, stderr: bool) -> None:
        descriptor = self._stderr if stderr else self._stdout
        if descriptor != self._stderr and not self._streams_meet:
            for chunk in chunks:
                _write_all(descriptor, chunk)
            return
        with self._stderr_lock:
            for chunk in _escaped(chunks) if self.is_terminal and descriptor == self._stderr else chunks:
                if chunk:
                    self._erase_status()
                    _write_all(descriptor, chunk)
                    self._is_mid_line = not chunk.endswith(b"\n")

    def show(self, lines: list[str]) -> None:
        """Writes lines of our own to stderr."""
        text = "".join(escape_control_chars(line) + "\n" for line in lines)
        with self._stderr_lock:
            self._erase_status()
            if text:
                _write_all(self._stderr, b"\n" * self._is_mid_line + _encoded(text))
                self._is_mid_line = False

    def show_status(self, line: str) -> None:
        """Replaces the status line, unless that would erase a command's unfinished line."""
        columns = os.get_terminal_size(self._stderr).columns or _DEFAULT_COLUMNS
        with self._stderr_lock:
            if not self._is_mid_line:
                _write_all(self._stderr, _ERASE_LINE + line.encode("ascii", "backslashreplace")[: columns - 1])
                self._has_status = True

    def _erase_status(self) -> None:
        if self._has_status:
            self._has_status = False
            _write_all(self._stderr, _ERASE_LINE)

    def has_lost_reader(self) -> bool:
        return has_lost_reader(self._output_stream)

    def file_size(self) -> int | None:
        return os.fstat(self._stdout).st_size if self._is_file else None

    def read_back(self, offset: int, length: int) -> bytes | None:
        if self._is_file:  # A shell opens it for writing only, so it is opened again.
            with suppress(OSError), open(f"/dev/fd/{self._stdout}", "rb") as file:
                return os.pread(file.fileno(), length, offset)
        return None


def _write_all(descriptor: int, data: bytes) -> None:
    try:
        write_all(descriptor, data)
    except BrokenPipeError:
        raise
    except OSError as error:
        stream = "stderr" if descriptor == sys.stderr.fileno() else "stdout"
        raise OSError(f"cannot write to {stream}: {error.strerror}") from None


def _escaped(chunks: Iterator[bytes]) -> Iterator[bytes]:
    for text in codecs.iterdecode(chunks, "utf-8", "backslashreplace"):
        yield _encoded("\n".join(map(escape_control_chars, re.split("\r?\n", text))))


def _encoded(text: str) -> bytes:
    return text.encode(sys.stderr.encoding, "backslashreplace")

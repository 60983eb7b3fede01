"""Writes a CSV row for each input that has ended. `autoscaler simulate` reads the file as a trace."""

from __future__ import annotations

import os
from contextlib import ExitStack
from pathlib import Path

from autoscaler._util.text import escape_control_chars, shortened
from autoscaler.core.policy.exits import Cause
from autoscaler.model.errors import InvalidInput
from autoscaler.tasks.map.task import Result

_HEADER = b"number,submit,duration,memory,limit,attempts,cause,exit_status,input\n"
_LONGEST_INPUT_BYTES = 4096
_FORMULA_STARTS = ("=", "+", "-", "@")


class JobLog:
    def __init__(self, path: Path, *, continues: bool) -> None:
        """Replaces an earlier log, or adds to it if the job `continues`. Any other file's content is left alone."""
        self._path = path
        if str(path) == "-":
            raise InvalidInput("--joblog: it takes a file, such as job.csv")
        with ExitStack() as cleanup:
            try:
                self._file = cleanup.enter_context(path.open("ab", buffering=0))
                self._write(self._opening(continues))
            except OSError as error:
                raise InvalidInput(f"--joblog: cannot write to {path}: {error.strerror}") from None
            cleanup.pop_all()

    def _opening(self, continues: bool) -> bytes:
        """Returns what must be written before the first row."""
        if not os.fstat(self._file.fileno()).st_size:
            return _HEADER
        with self._path.open("rb") as earlier:
            if earlier.read(len(_HEADER)) != _HEADER:
                raise InvalidInput(f"--joblog: that would replace {self._path}, which is no job log; name a new file")
            if not continues:
                self._file.truncate(0)
                return _HEADER
            # A full disk may have cut the last row short, inside its quotes.
            start = earlier.seek(max(0, earlier.seek(0, os.SEEK_END) - 8 * _LONGEST_INPUT_BYTES))
            self._file.truncate(start + earlier.read().rfind(b"\n") + 1)
            return b""

    def add(self, result: Result) -> None:
        attempt = result.attempt
        # A killed attempt may have no reading, but one that ran out of memory has used all that it had.
        peak_mb = attempt.peak_mb or (attempt.memory_mb if attempt.cause is Cause.OUT_OF_MEMORY else "")
        times = (f"{result.submitted_at:.6f}", f"{attempt.seconds:.6f}")
        status = "" if result.exit_status is None else result.exit_status
        cells = (result.number, *times, peak_mb, attempt.memory_mb, result.attempts, attempt.cause, status)
        try:
            self._write(f"{','.join(map(str, cells))},{_text_cell(result.value)}\n".encode())
        except OSError as error:
            raise OSError(f"cannot write the job log to {self._path}: {error.strerror}") from None

    def _write(self, data: bytes) -> None:
        while data:
            data = data[self._file.write(data) :]

    def close(self) -> None:
        self._file.close()


def _text_cell(value: bytes) -> str:
    """Returns the input as one quoted line, which a spreadsheet does not take for a formula."""
    text = escape_control_chars(shortened(value.decode(errors="backslashreplace"), _LONGEST_INPUT_BYTES))
    # The trace reader would turn a full-width quote into a plain one.
    text = text.replace('"', '""').replace("\uff02", r"\uff02")
    return f'"\'{text}"' if text.lstrip().startswith(_FORMULA_STARTS) else f'"{text}"'

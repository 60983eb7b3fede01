"""Applies the directives that appear as files in a folder, in Apache Gobblin's format."""

from __future__ import annotations

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from autoscaler._util.text import decode_text
from autoscaler.config.directive import Directive, OverlayNeeded
from autoscaler.core.commands import Receipt
from autoscaler.model.errors import AutoscalerError, InvalidInput, Reason, Refused
from autoscaler.model.limits import MAX_DIRECTIVE_CHARS

# The folder is polled, because it is often a network mount, which sends no change notifications.
SCAN_INTERVAL = 0.5
OVERLAY_STABLE_FOR = 3.0
INCOMPLETE_FILE_TIMEOUT = 10.0
_TEMPORARY_SUFFIXES = ("._COPYING_", ".tmp", "~")
_LONGEST_NAME_BYTES = 240


Apply = Callable[[Directive], Sequence[Receipt]]
_LARGEST_BYTES = 4 * MAX_DIRECTIVE_CHARS + 4

log = logging.getLogger(__name__)


class _FileState(NamedTuple):
    """What the scans have seen of one file. `handled` marks a file that was processed but could not be moved."""

    mtime_and_size: tuple[int, int]
    unchanged_since: float
    handled: bool = False


class DirectiveFolder:
    """Polls a folder, applies its files in timestamp order, and moves each to `applied/` or `errors/`.

    A file is moved only after its directive is stored. After a crash between the two, applying it again changes
    nothing.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, _FileState] = {}
        self._last_error = ""
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if folder.stat().st_mode & 0o002:
                raise InvalidInput(f"anyone can write to {folder}, and so run commands; use chmod o-w on it")
        except OSError as error:
            raise InvalidInput(f"cannot use the directive folder {folder}: {error.strerror}") from None

    @contextmanager
    def applying(self, apply: Apply) -> Iterator[None]:
        """Scans the folder in a background thread for the duration of the block."""
        closed = threading.Event()

        def run() -> None:
            while not closed.wait(SCAN_INTERVAL):
                self.scan(apply, time.monotonic(), closed.is_set)

        thread = threading.Thread(target=run, name="autoscaler-directives", daemon=True)
        thread.start()
        try:
            yield
        finally:
            closed.set()
            thread.join()

    def scan(self, apply: Apply, now: float, interrupted: Callable[[], bool] = lambda: False) -> None:
        """Processes the files that are ready. An error is logged once, and the next scan tries again."""
        try:
            self._list_files(now)
            for name in sorted(self._files, key=_timestamp_order):
                if interrupted() or not (self._files[name].handled or self._process(name, apply, now)):
                    break  # Later files must wait: applying them would make this one's timestamp stale.
            self._last_error = ""
        except (OSError, AutoscalerError) as error:
            if self._last_error != str(error):
                log.warning("The directives in %s must wait: %s", self._folder, error)
            self._last_error = str(error)

    def _list_files(self, now: float) -> None:
        found = {}
        with os.scandir(self._folder) as entries:
            for entry in entries:
                if entry.name.startswith((".", "_")) or entry.name.endswith(_TEMPORARY_SUFFIXES):
                    continue
                with suppress(FileNotFoundError):
                    if entry.is_file():
                        mtime_and_size = (entry.stat().st_mtime_ns, entry.stat().st_size)
                        earlier = self._files.get(entry.name)
                        found[entry.name] = (
                            earlier
                            if earlier and earlier.mtime_and_size == mtime_and_size
                            else _FileState(mtime_and_size, now)
                        )
        self._files = found

    def _process(self, name: str, apply: Apply, now: float) -> bool:
        """Applies or refuses one file, and moves it. Returns False if the file must wait for a later scan."""
        unchanged_for = now - self._files[name].unchanged_since
        # A new file waits one scan, in case one with an earlier timestamp is still being copied in. A file that holds
        # an overlay waits longer, because plain text does not show whether it is complete.
        if not unchanged_for or ("..." in name and unchanged_for < OVERLAY_STABLE_FOR):
            return False
        try:
            (receipt,) = apply(read_directive_file(self._folder / name))
        except (InvalidInput, Refused) as error:
            being_written = isinstance(error, IncompleteFile) and unchanged_for < INCOMPLETE_FILE_TIMEOUT
            if being_written or error.reason is Reason.POOL_STOPPED:
                return False
            log.warning("A directive file was refused, and is moved to %s: %s", self._folder / "errors", error)
            self._move(name, "errors", f"{error.reason}: {error}\n")
        else:
            for note in receipt.notes:
                log.warning("%s: %s", receipt.profile, note)
            self._move(name, "applied")
        return True

    def _move(self, name: str, subfolder: str, reason: str = "") -> None:
        """Moves a file to a subfolder, and writes any `reason` to a `.reason` file beside it."""
        try:
            (self._folder / subfolder).mkdir(exist_ok=True)
            target = _unused_path(self._folder / subfolder, name)
            if reason:
                Path(f"{target}.reason").write_text(reason, encoding="utf-8", errors="replace")
            (self._folder / name).rename(target)
            del self._files[name]
        except OSError as error:
            log.warning("Cannot move a directive file to %s: %s", self._folder / subfolder, error.strerror)
            self._files[name] = self._files[name]._replace(handled=True)


def _timestamp_order(name: str) -> tuple[int, str]:
    """The sort key of a file: its timestamp as a number. A name without one sorts first, and is then refused."""
    digits = re.match(r"\s*([0-9]*)", name)
    return int(digits[1] or 0) if digits else 0, name


def _unused_path(folder: Path, name: str) -> Path:
    """Returns a path in `folder` that overwrites no file, with a name short enough to take a suffix."""
    name = os.fsdecode(os.fsencode(name)[:_LONGEST_NAME_BYTES])
    candidates = (folder / (f"{name}.{number}" if number else name) for number in count())
    return next(path for path in candidates if not os.path.lexists(path))


class IncompleteFile(InvalidInput):
    """A directive file is empty, truncated or unreadable, perhaps because it is still being written."""


def read_directive_file(path: Path) -> Directive:
    """Parses a file's name as a directive. The content is read only if the name has "(...)" in place of its overlay."""
    try:
        return Directive.parse(path.name)
    except OverlayNeeded:
        pass
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise IncompleteFile(f"the file cannot be read: {error.strerror}") from None
    if len(content) > _LARGEST_BYTES:
        raise InvalidInput(f"the overlay is longer than the limit of {MAX_DIRECTIVE_CHARS:,} characters")
    return Directive.parse(path.name, _decode(content))


def _decode(content: bytes) -> str:
    """Decodes an overlay written as plain text, or by Java's `writeUTF`, which begins with a two-byte length."""
    if not content:
        raise IncompleteFile("the file is empty, but the (...) in its name stands for its content")
    try:
        if len(content) >= 2 and int.from_bytes(content[:2]) == len(content) - 2:
            # Java's writeUTF encodes each half of a surrogate pair on its own.
            halves = content[2:].decode(errors="surrogatepass")
            return halves.encode("utf-16", errors="surrogatepass").decode("utf-16")
        if content[0] < ord("\t"):
            raise IncompleteFile("the file is not as long as its first two bytes say")
        return decode_text(content)
    except UnicodeError:
        raise InvalidInput("the file is not UTF-8; save it as UTF-8") from None

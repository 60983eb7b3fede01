"""Notices when a pool's files are deleted or renamed, as by `rm` or a tmp cleaner, and has them made again."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from autoscaler._util.files import let_deletion_finish, write_private
from autoscaler.model.errors import AutoscalerError, Reason

INTERVAL = 0.5

Restorer = Callable[[], Iterable[Path]]
"""Makes again whichever of its files are gone, and returns their paths. STATE_IN_USE means that it never can."""


class FolderWatch:
    """Calls the restorers in order, on a thread of its own, and says what they did.

    It polls, since inotify does not report the renaming of a parent folder, and each user has few instances of it.
    """

    def __init__(
        self,
        restorers: Sequence[Restorer],
        notify: Callable[[str], None],
        on_takeover: Callable[[AutoscalerError], None],
    ) -> None:
        self.restorers = list(restorers)
        self._notify = notify
        self._on_takeover = on_takeover
        self._last_failure = ""
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="autoscaler-folders", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closed.is_set():
            self._check()
            self._closed.wait(INTERVAL)

    def _check(self) -> None:
        restored: list[Path] = []
        failure = ""
        for restore in tuple(self.restorers):
            try:
                restored += restore()
            except (AutoscalerError, OSError) as error:
                if isinstance(error, AutoscalerError) and error.reason is Reason.STATE_IN_USE:
                    self._closed.set()
                    self._on_takeover(error)
                    return
                failure = f"the pool has lost files, and cannot make them again yet: {error}"
                break  # The later ones need the folder that an earlier one makes and locks.
        if restored:
            self._notify(_describe(restored))
        if failure and failure != self._last_failure:
            self._notify(failure)
        self._last_failure = failure


def _describe(paths: Sequence[Path]) -> str:
    """Names the files, but none that is within a folder that is also named."""
    outermost = [str(path) for path in dict.fromkeys(paths) if not set(paths).intersection(path.parents)]
    verb, pronoun = ("was", "it") if len(outermost) == 1 else ("were", "them")
    return f"{', '.join(outermost)} {verb} deleted or moved while in use; the pool has made {pronoun} again"


class SmallFiles:
    """Remembers the latest content of files that are seldom written, and that only a later start reads."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._contents: dict[Path, bytes | None] = dict.fromkeys(paths)
        with suppress(OSError):
            self.restore()

    def restore(self) -> list[Path]:
        restored = []
        for path, content in self._contents.items():
            with suppress(FileNotFoundError):
                self._contents[path] = path.read_bytes()
                continue
            if content is not None:
                let_deletion_finish()
                write_private(path, content)
                restored.append(path)
        return restored

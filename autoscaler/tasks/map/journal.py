"""Records which inputs have succeeded, so that a later run on the same state folder skips them."""

from __future__ import annotations

import hashlib
from collections import Counter
from typing import NamedTuple

from autoscaler.tasks.map.database import Database
from autoscaler.tasks.map.spool import AttemptOutput


class InputKey(NamedTuple):
    """Identifies an input wherever it stands in the list."""

    digest: bytes
    occurrence: int
    """Tells equal inputs apart, from 1."""


class Success(NamedTuple):
    unprinted_output: int | None


class Journal:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._occurrences: Counter[bytes] = Counter()

    def next_key(self, value: bytes) -> InputKey | None:
        """Returns the key of the next input of the list, or None if there is no state folder."""
        if not self._database.is_durable:
            return None
        digest = hashlib.blake2b(value, digest_size=16).digest()
        self._occurrences[digest] += 1
        return InputKey(digest, self._occurrences[digest])

    def earlier_success(self, key: InputKey | None) -> Success | None:
        if not (key and self._database.is_resumed):
            return None
        with self._database.transaction() as database:
            row = database.execute(
                "SELECT (SELECT output FROM chunks WHERE output = succeeded.output)"
                " FROM succeeded WHERE digest = ? AND occurrence = ?",
                key,
            ).fetchone()
        return Success(*row) if row else None

    def record(self, key: InputKey | None, output: AttemptOutput) -> Success:
        """Stores a success together with the end of its output, so that neither is ever stored alone."""
        if key or not output.is_empty:
            with self._database.transaction() as database:
                output.flush()
                if key:
                    database.execute("INSERT INTO succeeded VALUES (?, ?, ?)", (*key, output.id))
        return Success(output.id)

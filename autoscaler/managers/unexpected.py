"""Tells users of an unexpected error in the manager, and where its traceback is."""

from __future__ import annotations

from pathlib import Path

_log_path: Path | None = None


def set_log_path(path: Path) -> None:
    """Records the file that this process's stderr goes to. A standalone manager does not know of one."""
    global _log_path
    _log_path = path.absolute()


def describe_error(error: BaseException) -> str:
    """Describes an unexpected error for users. It gives only the type, since the text may contain secrets."""
    return f"the manager met an error ({type(error).__name__}); see {_log_path or 'its stderr'}"

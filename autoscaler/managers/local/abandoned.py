"""Clears up after this user's pools that were killed together with their manager and its guard.

Every step can be repeated, and concerns only one dead manager's token or one temporary folder, neither of which is ever
used again. So any number of managers may do this at once, with no lock.
"""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from pathlib import Path

from autoscaler.model.errors import AutoscalerError
from autoscaler.rpc.manager_process import lock_owner_pid
from autoscaler.rpc.process_records import open_records, record_paths

# A process that SIGKILL cannot end must not hold up every later start. The next one tries again.
_PATIENCE = 2.0


def clear_abandoned() -> None:
    """Ends what dead managers left, and removes the temporary folders of dead controllers.

    Call it before this process has a record of its own.
    """
    with suppress(OSError):
        for record in open_records("manager", live=False):
            # Imported only when there is work, since a cluster's manager has no other use for it.
            from autoscaler.managers.local import sweep

            with suppress(AutoscalerError, OSError):
                sweep.sweep_file(Path(record.name), _PATIENCE)
        for record in open_records("temporary", live=False):
            with suppress(AutoscalerError, OSError, ValueError):
                if _remove_temporary_folder(Path(os.fsdecode(record.read()))):
                    os.unlink(record.name)
        for record in open_records("state", live=False):
            Path(record.name).unlink(missing_ok=True)


def _remove_temporary_folder(folder: Path) -> bool:
    """Returns False if it is too soon, as when the folder's manager is still stopping its workers."""
    from autoscaler.managers.local import sweep

    # A record that a power cut has left incomplete could name any parent of the folder.
    if not (folder.is_absolute() and record_paths("temporary", folder)):
        return True
    if lock_owner_pid(folder) is not None or record_paths("manager", folder):
        return False
    if folder.exists() and not folder.is_symlink() and folder.stat().st_uid == os.geteuid():
        sweep.sweep_predecessors(folder, _PATIENCE)
        shutil.rmtree(folder, ignore_errors=True)
    return True

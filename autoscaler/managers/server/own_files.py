"""The lock, log and record of a pool's own manager, which it can make again after they are deleted."""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

from autoscaler._util.files import file_id
from autoscaler.rpc.manager_process import LOCK_NAME, LOG_NAME, ORPHAN_SUFFIX, ManagerConfig, acquire_lock
from autoscaler.rpc.process_records import ProcessRecord


class OwnFiles:
    """Make it once the backend is open, since the record holds a copy of the local backend's orphan file."""

    def __init__(self, config: ManagerConfig) -> None:
        self._config = config
        self._run_dir = run_dir = Path(config.run_dir)
        self._lock_id = file_id(run_dir / LOCK_NAME)
        # Kept open, so that what is appended to one can still be read after it is deleted.
        self._orphan_files = {path: os.open(path, os.O_RDONLY) for path in run_dir.glob(f"*{ORPHAN_SUFFIX}")}
        self._record = ProcessRecord("manager", run_dir, self._record_content())

    def _record_content(self) -> bytes:
        content = b"%d\n" % os.getpid()
        for path, descriptor in self._orphan_files.items():
            content += json.dumps(["original", str(path)]).encode() + b"\n"
            content += os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        return content

    def restore(self) -> bool:
        """Restores the files, and the working directory. Returns False if another manager has the folder now."""
        self._record.update(self._record_content())
        with suppress(OSError):
            os.chdir(self._config.cwd)
        lock, log = self._run_dir / LOCK_NAME, self._run_dir / LOG_NAME
        if not lock.exists() or file_id(lock) != self._lock_id:
            if not acquire_lock(self._run_dir, self._config.settings):
                return False
            self._lock_id = file_id(lock)
        if file_id(log) != file_id(sys.stderr.fileno()):
            with log.open("ab") as file:
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(file.fileno(), stream.fileno())
        return True

    def close(self) -> None:
        self._record.close()

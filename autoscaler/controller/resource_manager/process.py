"""Starts a pool's own manager as a child process, starts it again if it dies, and ends it."""

from __future__ import annotations

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import tenacity

from autoscaler.config.manager import BackendSettings
from autoscaler.model.endpoint import Endpoint
from autoscaler.model.errors import AutoscalerError, InvalidInput, Reason
from autoscaler.rpc.endpoints import make_private_folder, socket_address
from autoscaler.rpc.manager_process import (
    LOG_NAME,
    SOCKET_NAME,
    ManagerConfig,
    has_other_settings,
    lock_owner_pid,
    records_path,
    remove_all_but_logs,
)

# The child is told where this package is, since only the client program's `sys.path` may have it. Imported objects
# are never freed, so they are frozen to spare the garbage collector from scanning them.
_BOOTSTRAP = (
    "import gc, sys; gc.disable(); sys.path.append(sys.argv[1]); "
    "from autoscaler.managers.server.embedded import main; gc.freeze(); gc.enable(); main()"
)
_TIME_TO_EXIT = 30.0
_LARGEST_LOG_BYTES = 1024 * 1024

log = logging.getLogger(__name__)


class EmbeddedManager:
    """The manager process of one run folder, whether this controller or an earlier one started it."""

    def __init__(self, settings: BackendSettings, application_id: str, run_dir: Path, *, outlives_client: bool) -> None:
        make_private_folder(run_dir)
        self.endpoint = Endpoint(socket_address(run_dir, SOCKET_NAME))
        self._config = ManagerConfig(settings, application_id, str(run_dir), 0 if outlives_client else os.getpid())
        self._run_dir = run_dir
        # Saved so that a restarted manager gives workers the same folder and environment as the first one did.
        self._cwd, self._environment = os.getcwd(), dict(os.environ)
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._ended = False

    def take_over(self, *, state_is_new: bool) -> None:
        """Ends a manager that an earlier controller left if the pool's state is new, and otherwise keeps it."""
        if state_is_new:
            # Without the old state its workers cannot be adopted, and would run beside the new ones.
            self._terminate()
        elif has_other_settings(self._run_dir, self._config.settings):
            log.warning("The running manager keeps its earlier [manager] settings; stop the pool to change them")

    def is_running(self) -> bool:
        return lock_owner_pid(self._run_dir) is not None

    def ensure_running(self) -> None:
        with self._lock:
            if not self._ended and not self.is_running():
                try:
                    self._start()
                except OSError as error:
                    message = f"cannot start the {self._config.settings.kind} manager: {error}"
                    raise AutoscalerError(message, Reason.UNAVAILABLE) from None

    def _start(self) -> None:
        self._reap()
        make_private_folder(self._run_dir)
        log_path = self._run_dir / LOG_NAME
        overgrown = log_path.exists() and log_path.stat().st_size > _LARGEST_LOG_BYTES
        with open(log_path, "wb" if overgrown else "ab") as log_file:
            self._child = child = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, str(Path(__file__).parents[3])],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                cwd=self._cwd,
                env=self._environment,
                # Keeps the terminal's Ctrl-C from the manager, so that the client program decides how workers end.
                start_new_session=True,
            )
        assert child.stdin and child.stdout
        with child.stdout:
            child.stdin.write(self._config.encode())
            answer = child.stdout.readline()
        if not answer:
            message = f"the {self._config.settings.kind} manager ended as it started; see {log_path}"
            raise AutoscalerError(message, Reason.UNAVAILABLE)
        if answer.strip():
            error = json.loads(answer)
            reason = Reason(error["reason"])
            raise (InvalidInput if reason is Reason.INVALID_ARGUMENT else AutoscalerError)(error["message"], reason)

    def end(self) -> bool:
        """Stops the manager, which ends its remaining containers. Returns False if it left any on its cluster."""
        with self._lock:
            self._ended = True
        self._terminate()
        self._reap()
        left_nothing = not records_path(self._run_dir, self._config.settings.kind).exists()
        if self._config.driver_pid:
            remove_all_but_logs(self._run_dir)
        return left_nothing

    def _terminate(self) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            if pid := lock_owner_pid(self._run_dir):
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
            if self._wait_for_exit():
                break

    def leave_running(self) -> None:
        with self._lock:
            self._ended = True
        if self._child:
            threading.Thread(target=self._reap, name="autoscaler-reaper", daemon=True).start()

    def _wait_for_exit(self) -> bool:
        """Polls the manager's lock until it is free. `wait` would not work for an earlier controller's child."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda gone: not gone),
            wait=tenacity.wait_exponential(multiplier=0.001, max=0.005),
            stop=tenacity.stop_after_delay(_TIME_TO_EXIT),
            retry_error_callback=lambda _: False,
        )
        return retrying(lambda: lock_owner_pid(self._run_dir) is None)

    def _reap(self) -> None:
        child, self._child = self._child, None
        if child and child.stdin:
            child.stdin.close()
            child.wait()

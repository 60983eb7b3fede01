"""Runs a pool to its end, showing what it does."""

from __future__ import annotations

import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

from autoscaler.api.pool import Pool
from autoscaler.api.pool_file import PoolFile
from autoscaler.cli.interrupts import STOPPING_NOTE, Interrupted, signals_interrupting
from autoscaler.cli.render.live import open_display
from autoscaler.cli.render.summary import Summary
from autoscaler.cli.render.text import escape_control_chars, event_line, print_error, print_json
from autoscaler.cli.run_state import claim_folder, without_overlap
from autoscaler.core.commands import RerunFailed
from autoscaler.model.endpoint import Endpoint
from autoscaler.model.errors import AutoscalerError, WaitTimeout
from autoscaler.model.protocol import Outcome
from autoscaler.model.status import OutputLine
from autoscaler.plugins.settings import read_manager

if TYPE_CHECKING:
    from autoscaler.report.recorder import Recorder

_FINAL_STATUS = {"succeeded": Outcome.SUCCEEDED, "interrupted": Outcome.KILLED}


def final_status(outcome: str) -> Outcome:
    """Returns the application's final status for a summary's outcome."""
    return _FINAL_STATUS.get(outcome, Outcome.FAILED)


class Job:
    """A pool that runs in the foreground until its workers are done, and then prints a summary."""

    def __init__(
        self, file: PoolFile, *, as_json: bool, recorder: Recorder | None = None, state_dir: Path | None = None
    ) -> None:
        # A job is finite, so by default its own manager keeps all output. A remote manager has its own limit.
        is_remote = isinstance(read_manager(file.manager).backend, Endpoint)
        manager = file.manager if is_remote else {"log_limit": 0, **file.manager}
        profiles = file.profiles
        if state_dir:
            claim_folder(state_dir, file)
            profiles = {name: without_overlap(profile) for name, profile in profiles.items()}
        self._began_at = time.time()
        self._is_resumable = state_dir is not None
        self._pool = Pool(
            profiles,
            name=file.name,
            manager=manager,
            state_dir=state_dir,
            on_output=self._show_output,
            advertise=file.advertise,
        )
        self._display = open_display(lambda: self._pool.status(workers=False), keep_stdout_clear=as_json)
        self._summary = Summary()
        self._recorder = recorder
        self._as_json = as_json
        self._write_error: OSError | None = None

    def run(self, timeout: float | None, *, fail_fast: bool) -> int:
        """Runs the job, and returns the command's exit code."""
        began = time.monotonic()
        event_thread = threading.Thread(target=self._show_events, name="events", daemon=True)
        with signals_interrupting(), self._pool, self._display:
            event_thread.start()
            outcome, exit_code, error = self._wait(timeout, fail_fast)
            try:
                self._pool._stop(final_status(outcome))
            except Interrupted as again:
                outcome, exit_code = "interrupted", again.exit_code
            event_thread.join()
        if self._write_error:
            if outcome == "interrupted":  # Closing the terminal causes both, so the write error adds nothing.
                return exit_code
            raise self._write_error
        report = self._summary.report(self._pool.status(workers=False), outcome, time.monotonic() - began, error)
        if self._as_json:
            print_json(report)
        else:
            print("", *report.lines(), sep="\n")
        if error:
            print_error(error)
        if self._recorder:
            self._recorder.write(report.name, outcome.replace("_", " "))
            if not self._as_json:
                print(escape_control_chars(f"Report: {self._recorder.path}"))
        return exit_code

    def _wait(self, timeout: float | None, fail_fast: bool) -> tuple[str, int, str]:
        """Waits for the workers, and returns the outcome, the exit code and any error message."""
        try:
            if self._is_resumable:
                self._rerun_earlier_failures()
            self._pool.wait_done(timeout=timeout, fail_fast=fail_fast)
        except Interrupted as interruption:
            self._show(STOPPING_NOTE, stderr=True)
            return "interrupted", interruption.exit_code, ""
        except AutoscalerError as error:
            return "timed_out" if isinstance(error, WaitTimeout) else "failed", 1, str(error)
        return "succeeded", 0, ""

    def _rerun_earlier_failures(self) -> None:
        for name, profile in self._pool.status(workers=False).profiles.items():
            if profile.states.get("failed"):
                self._pool._execute(RerunFailed(name), None)

    def _show_events(self) -> None:
        for event in self._pool.events(follow=True):
            self._summary.add(event)
            if self._recorder:
                self._recorder.add(event)
            is_from_earlier_run = self._is_resumable and event.time < self._began_at
            if self._display.wants(event) and not is_from_earlier_run:
                self._show(event_line(event))

    def _show_output(self, line: OutputLine) -> None:
        self._show(f"[{line.worker}] {escape_control_chars(line.text)}", stderr=line.stderr)

    def _show(self, line: str, *, stderr: bool = False) -> None:
        try:
            self._display.show(line, stderr=stderr)
        except OSError as error:
            if not self._write_error:
                self._write_error = error
                threading.Thread(target=self._pool._stop, args=(Outcome.FAILED,), daemon=True).start()

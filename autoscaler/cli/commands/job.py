"""Runs a pool to its end, showing what it does."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from autoscaler.api.pool import Pool
from autoscaler.api.pool_file import PoolFile
from autoscaler.cli.render.live import open_display
from autoscaler.cli.render.summary import Summary
from autoscaler.cli.render.text import escape_control_chars, event_line, print_error, print_json
from autoscaler.model.endpoint import Endpoint
from autoscaler.model.errors import AutoscalerError, WaitTimeout
from autoscaler.model.protocol import Outcome
from autoscaler.model.status import OutputLine
from autoscaler.plugins.settings import read_manager

if TYPE_CHECKING:
    from autoscaler.report.recorder import Recorder

_FINAL_STATUS = {"succeeded": Outcome.SUCCEEDED, "interrupted": Outcome.KILLED}


class _Interrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number


class Job:
    """A pool that runs in the foreground until its workers are done, and then prints a summary."""

    def __init__(self, file: PoolFile, *, as_json: bool, recorder: Recorder | None = None) -> None:
        # A job is finite, so by default its own manager keeps all output. A remote manager has its own limit.
        is_remote = isinstance(read_manager(file.manager).backend, Endpoint)
        manager = file.manager if is_remote else {"log_limit": 0, **file.manager}
        self._pool = Pool(file.profiles, name=file.name, manager=manager, on_output=self._show_output)
        self._display = open_display(lambda: self._pool.status(workers=False), keep_stdout_clear=as_json)
        self._summary = Summary()
        self._recorder = recorder
        self._as_json = as_json
        self._write_error: OSError | None = None

    def run(self, timeout: float | None, *, fail_fast: bool) -> int:
        """Runs the job, and returns the command's exit code."""
        began = time.monotonic()
        event_thread = threading.Thread(target=self._show_events, name="events", daemon=True)
        with _signals_interrupting(), self._pool, self._display:
            event_thread.start()
            outcome, exit_code, error = self._wait(timeout, fail_fast)
            try:
                self._pool._stop(_FINAL_STATUS.get(outcome, Outcome.FAILED))
            except _Interrupted as again:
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
            self._pool.wait_done(timeout=timeout, fail_fast=fail_fast)
        except _Interrupted as interruption:
            self._show("Stopping the workers; interrupt again to kill them.", stderr=True)
            return "interrupted", interruption.exit_code, ""
        except AutoscalerError as error:
            return "timed_out" if isinstance(error, WaitTimeout) else "failed", 1, str(error)
        return "succeeded", 0, ""

    def _show_events(self) -> None:
        for event in self._pool.events(follow=True):
            self._summary.add(event)
            if self._recorder:
                self._recorder.add(event)
            if self._display.wants(event):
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


@contextmanager
def _signals_interrupting() -> Iterator[None]:
    def interrupt(number: int, frame: object) -> None:
        raise _Interrupted(number)

    # SIGHUP stays ignored under nohup.
    hangup = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    earlier: dict[int, Callable[..., object] | int | None] = {
        number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM, *hangup)
    }
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)

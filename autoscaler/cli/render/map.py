"""What `autoscaler map` says: its progress bar, its notes on retries, and its summary."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from autoscaler._util.text import shortened
from autoscaler.cli.render.status import counts, enforcement_line
from autoscaler.cli.render.summary import outcome_phrase
from autoscaler.cli.render.text import wrapped_list
from autoscaler.config.units import format_duration, format_size
from autoscaler.model.status import PoolStatus
from autoscaler.tasks.map.job import Progress
from autoscaler.tasks.map.task import Result
from autoscaler.tasks.pool import PROFILE

_BAR_WIDTH = 20
_SHOWN_INPUT_BYTES = 1000
_SHOWN_STDERR_LINES = 40
"""Enough to reach back past a stack trace to the error that it belongs to."""
_MOST_UNGROUPED_FAILURES = 10


def progress_line(progress: Progress, waiting_for: str) -> str:
    ended, total, failed = progress.ended, progress.total, len(progress.failures)
    if total:
        parts = [f"[{'#' * (_BAR_WIDTH * ended // total):-<{_BAR_WIDTH}}] {ended:,}/{total:,}"]
    else:
        parts = [f"{ended:,}/{progress.read:,} so far"]
    if failed:
        parts.append(f"{failed:,} failed")
    if waiting_for:
        parts.append(f"waiting: {waiting_for}")
    elif total and progress.first_started_at and (ended_here := ended - progress.skipped):
        seconds = (time.monotonic() - progress.first_started_at) / ended_here * (total - ended)
        parts.append(f"about {format_duration(max(1, round(seconds)))} left")
    return ", ".join(parts)


def retry_line(result: Result, memory_mb: int) -> str:
    size = f" with {format_size(memory_mb)}" if memory_mb > result.attempt.memory_mb else ""
    return f"{_label(result.number, result.value)} {result.attempt.description}; running it again{size}"


def _label(number: int, value: bytes) -> str:
    return f"input {number} ({shortened(value.decode(errors='backslashreplace'), _SHOWN_INPUT_BYTES)})"


@dataclass(frozen=True)
class InputCounts:
    """The field names are keys of `map --json`."""

    total: int
    succeeded: int
    skipped: int
    failed: int
    unfinished: int


@dataclass(frozen=True)
class FailedInput:
    """The field names are keys of `map --json`."""

    number: int
    input: str
    cause: str
    exit_status: int | None
    attempts: int
    message: str
    stderr: str

    @property
    def label(self) -> str:
        return _label(self.number, os.fsencode(self.input))

    @property
    def description(self) -> str:
        return self.message + (f" (attempt {self.attempts})" if self.attempts > 1 else "")

    @property
    def stderr_lines(self) -> list[str]:
        return self.stderr.rstrip().splitlines()[-_SHOWN_STDERR_LINES:]


def _failure_lines(failures: Sequence[FailedInput]) -> Iterator[str]:
    """Names every input. Many that failed in one way share a heading, and are grouped by their last line on stderr."""
    alike: dict[str, list[FailedInput]] = {}
    for failure in failures:
        alike.setdefault(failure.description, []).append(failure)
    for description, group in alike.items():
        if len(group) <= _MOST_UNGROUPED_FAILURES:
            for failure in group:
                yield f"  {failure.label} {description}"
                yield from (f"    {line}" for line in failure.stderr_lines)
            continue
        yield f"  Each of these {len(group):,} inputs {description}:"
        by_last_line: dict[str, list[str]] = {}
        for failure in group:
            by_last_line.setdefault("".join(failure.stderr_lines[-1:]), []).append(failure.label)
        for last_line, labels in by_last_line.items():
            *lines, last = wrapped_list(labels, "    ")
            yield from (*lines, f"{last}: {last_line}" if last_line else last)


@dataclass(frozen=True)
class MapSummary:
    """A job's results. The field names are keys of `map --json`."""

    name: str
    outcome: str
    error: str | None
    seconds: float
    inputs: InputCounts
    failures: Sequence[FailedInput]
    retries: Mapping[str, int]
    memory_mb: int
    largest_memory_mb: int
    peak_mb: int | None
    memory_enforcement: str
    enforcement_note: str

    def lines(self) -> list[str]:
        inputs = self.inputs
        others = {"succeeded earlier": inputs.skipped, "failed": inputs.failed, "unfinished": inputs.unfinished}
        tally = f"{inputs.succeeded:,} of {inputs.total:,} inputs succeeded"
        tally += "".join(f", {count:,} {what}" for what, count in others.items() if count)
        lines = [f"{outcome_phrase(self.outcome, self.seconds)}: {tally}."]
        if self.peak_mb:
            sizes = map(format_size, (self.memory_mb, self.largest_memory_mb, self.peak_mb))
            lines.append("Memory: {} at first, {} at most, with a peak of {}".format(*sizes))
        if self.enforcement_note:
            lines.append(enforcement_line(self.memory_enforcement, self.enforcement_note))
        if self.retries:
            lines.append(f"Retried: {counts(self.retries)}")
        if self.failures:
            lines += ["Failed:", *_failure_lines(self.failures)]
        return lines


def summarize(progress: Progress, status: PoolStatus, outcome: str, seconds: float, error: str) -> MapSummary:
    total, memory_mb = progress.total or progress.read, status.profiles[PROFILE].memory_mb
    return MapSummary(
        name=status.name,
        outcome=outcome,
        error=error or None,
        seconds=round(seconds, 3),
        inputs=InputCounts(total, progress.succeeded, progress.skipped, len(progress.failures), total - progress.ended),
        failures=list(map(_failed_input, sorted(progress.failures))),
        retries=dict(progress.retries),
        memory_mb=memory_mb,
        largest_memory_mb=max(progress.largest_memory_mb, progress.grown_mb, memory_mb),
        peak_mb=progress.peak_mb or None,
        memory_enforcement=status.memory_enforcement,
        enforcement_note=status.enforcement_note,
    )


def _failed_input(result: Result) -> FailedInput:
    return FailedInput(
        number=result.number,
        input=os.fsdecode(result.value),
        cause=result.attempt.cause.value,
        exit_status=result.exit_status,
        attempts=result.attempts,
        message=result.attempt.description,
        stderr=result.stderr_tail,
    )

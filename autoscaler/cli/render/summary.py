"""The summary that `autoscaler run` prints at the end."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from autoscaler._util.text import escape_control_chars
from autoscaler.cli.render.status import counts
from autoscaler.cli.render.text import table
from autoscaler.config.units import format_duration, format_size
from autoscaler.core.memory.sizer import memory_for_peak_mb
from autoscaler.model.events import Event
from autoscaler.model.status import PoolStatus, ProfileStatus

_KEPT_REPLACEMENTS = 1000
_SHOWN_REPLACEMENTS = 20


@dataclass(frozen=True)
class ProfileSummary:
    """One profile's results. The field names are keys of `run --json`."""

    workers: int
    done: int
    failed: int
    replacements: Mapping[str, int]
    memory_mb: int
    largest_memory_mb: int
    peak_mb: int | None
    suggested_memory_mb: int | None


@dataclass(frozen=True)
class RunSummary:
    """A run's results. The field names are keys of `run --json`."""

    name: str
    outcome: str
    error: str | None
    seconds: float
    profiles: Mapping[str, ProfileSummary]
    replacements: Sequence[Event]
    memory_enforcement: str
    log_location: str | None

    def lines(self) -> list[str]:
        rows = [
            (
                name,
                f"{each.done}/{each.workers}",
                each.failed,
                *map(_size, (each.memory_mb, each.largest_memory_mb, each.peak_mb, each.suggested_memory_mb)),
                counts(each.replacements),
            )
            for name, each in self.profiles.items()
            if each.workers
        ]
        header = ("PROFILE", "DONE", "FAILED", "MEMORY", "LARGEST", "PEAK", "SUGGESTED", "REPLACED")
        return [
            f"{outcome_phrase(self.outcome, self.seconds)}.",
            *table(header, rows),
            *self._replacement_lines(),
            *([escape_control_chars(f"Memory limits: {self.memory_enforcement}")] if self.memory_enforcement else []),
            escape_control_chars(f"Logs: {self.log_location or 'none, since no worker wrote anything'}"),
        ]

    def _replacement_lines(self) -> list[str]:
        shown = self.replacements[:_SHOWN_REPLACEMENTS]
        unshown = sum(sum(each.replacements.values()) for each in self.profiles.values()) - len(shown)
        # The last clause of such an event's message announces the replacement, which the heading already does.
        lines = [f"  {escape_control_chars(event.message.rpartition('; ')[0])}" for event in shown]
        return ["Replaced:", *lines, *([f"  and {unshown} more"] if unshown > 0 else [])] if shown else []


def outcome_phrase(outcome: str, seconds: float) -> str:
    """Returns the start of a summary, such as "The job timed out after 5s"."""
    verb = "was interrupted" if outcome == "interrupted" else outcome.replace("_", " ")
    return f"The job {verb} after {format_duration(seconds)}"


def _size(size_mb: int | None) -> str:
    return format_size(size_mb) if size_mb else "-"


class Summary:
    """Collects a run's events, and builds its `RunSummary` at the end."""

    def __init__(self) -> None:
        self._replacements: list[Event] = []
        self._largest_mb: dict[str | None, int] = {}

    def add(self, event: Event) -> None:
        if event.memory_mb:
            self._largest_mb[event.profile] = max(event.memory_mb, self._largest_mb.get(event.profile, 0))
        if event.next_memory_mb and len(self._replacements) < _KEPT_REPLACEMENTS:
            self._replacements.append(event)

    def report(self, status: PoolStatus, outcome: str, seconds: float, error: str) -> RunSummary:
        logs = status.log_location
        return RunSummary(
            name=status.name,
            outcome=outcome,
            error=error or None,
            seconds=round(seconds, 3),
            profiles={name: self._profile_summary(profile) for name, profile in status.profiles.items()},
            replacements=self._replacements,
            memory_enforcement=status.memory_enforcement,
            log_location=logs if not os.path.isabs(logs) or os.path.exists(logs) else None,
        )

    def _profile_summary(self, profile: ProfileStatus) -> ProfileSummary:
        done = profile.states.get("done", 0)
        # Suggest a size only if every worker finished: an unfinished worker's peak is only a lower bound.
        suggested = memory_for_peak_mb(profile.peak_mb)
        return ProfileSummary(
            workers=profile.set_point,
            done=done,
            failed=profile.states.get("failed", 0),
            replacements=profile.replacements,
            memory_mb=profile.memory_mb,
            largest_memory_mb=self._largest_mb.get(profile.name, profile.memory_mb),
            peak_mb=profile.peak_mb or None,
            suggested_memory_mb=min(suggested, profile.cap_mb) if suggested and done == profile.set_point else None,
        )

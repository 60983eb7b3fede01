"""The settings that a profile's history suggests."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from autoscaler.core.exits import Cause
from autoscaler.core.headroom import memory_for_peak_mb
from autoscaler.core.units import format_duration, format_size
from autoscaler.report.markup import counted
from autoscaler.report.timeline import Ending, ProfileHistory

_WORTH_SHRINKING = 0.7
_FEWEST_TO_LEARN_FROM = 8
_WIDE_SPREAD = 2
_SHORT_DIP = 600.0
_FEWEST_DIPS = 3


@dataclass(frozen=True, slots=True)
class Suggestion:
    setting: str
    reason: str


def suggest(profile: ProfileHistory) -> list[Suggestion]:
    return [each for rule in (_cap, _memory, _start_timeout, _idle_timeout) for each in rule(profile)]


def _cap(profile: ProfileHistory) -> Iterator[Suggestion]:
    if sizes := [each.memory_mb for each in profile.given_up if each.cause == Cause.OUT_OF_MEMORY and each.memory_mb]:
        yield Suggestion(
            f'max_memory = "{format_size(2 * max(sizes))}"',
            f"{counted(len(sizes), 'worker')} failed for good on running out of memory, at up to "
            f"{format_size(max(sizes))}. The real need is not known, so try twice that, if a node has room.",
        )


def _memory(profile: ProfileHistory) -> Iterator[Suggestion]:
    sufficed = [each for each in profile.attempts if each.ending in (Ending.COMPLETED, Ending.STOPPED) and each.peak_mb]
    killed = [each for each in profile.attempts if each.ending is Ending.OUT_OF_MEMORY]
    too_small_mb = max((each.memory_mb for each in killed), default=0)
    largest_mb = max((each.memory_mb for each in sufficed), default=0)
    if largest_mb <= too_small_mb:
        return  # No size has yet been seen to be enough.
    peaks = [each.peak_mb for each in sufficed]
    # A size that was given is within max_memory, which events do not state.
    size_mb = min(memory_for_peak_mb(max(*peaks, too_small_mb)), largest_mb)
    usual_mb = round(median(each.memory_mb for each in sufficed))
    setting, most = f'memory = "{format_size(size_mb)}"', format_size(max(peaks))
    if killed:
        lost = format_duration(sum(each.end - each.start for each in killed))
        yield Suggestion(
            setting,
            f"{counted(len(killed), 'attempt')} ran out of memory, at up to {format_size(too_small_mb)}, "
            f"after {lost} of running in all. The most that a later one used was {most}.",
        )
    elif size_mb <= _WORTH_SHRINKING * usual_mb:
        yield Suggestion(
            setting,
            f"Workers were typically given {format_size(usual_mb)}, but none that completed or was stopped used "
            f"more than {most}.",
        )
    if len(peaks) >= _FEWEST_TO_LEARN_FROM and max(peaks) >= _WIDE_SPREAD * median(peaks):
        yield Suggestion(
            "learn_memory = true",
            f"Half of the peaks were {format_size(math.ceil(median(peaks)))} or less and the highest was {most}, "
            "so one size for all wastes memory. This has the pool weigh that against retries.",
        )


def _start_timeout(profile: ProfileHistory) -> Iterator[Suggestion]:
    late = [each.end - each.start for each in profile.attempts if each.exit and each.exit.cause == Cause.START_TIMEOUT]
    if late and max(late):  # One that never ran does not show how long it was waited for.
        yield Suggestion(
            f'start_timeout = "{format_duration(math.ceil(2 * max(late)))}"',
            f"{counted(len(late), 'attempt')} did not become ready in time, after running for up to "
            f"{format_duration(max(late))}. More time helps only if they are slow, not stuck.",
        )


def _idle_timeout(profile: ProfileHistory) -> Iterator[Suggestion]:
    moves = [(time, after > before) for (_, before), (time, after) in pairwise(profile.set_points)]
    dips = [then - time for (time, rose), (then, rises) in pairwise(moves) if rises and not rose]
    short = [each for each in dips if each <= _SHORT_DIP]
    if len(short) >= _FEWEST_DIPS:
        wait = format_duration(max(1, math.ceil(median(short))))
        yield Suggestion(
            f"idle_timeout: {wait} longer",
            f"The set point fell and soon rose again {len(short):,} times, half of them within {wait}. "
            "If the profile follows demand, keeping idle workers longer saves those starts, and costs idle time.",
        )

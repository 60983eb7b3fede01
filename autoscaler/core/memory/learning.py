"""What a profile with `learn_memory` learns from the ends of its containers. It is stored as plain JSON."""

from __future__ import annotations

import math
import statistics
from typing import NamedTuple, TypedDict

from autoscaler.core.memory.ladder import best_ladder, is_stale, weighted
from autoscaler.core.policy.exits import Cause
from autoscaler.core.state.ledger import Container, ProfileState, StopReason, Worker

_HISTORY = 128
"""Shorter than a MemorySizer's, since it is written out whenever a container ends."""
# A manager's peak may be a sample, and in a pool an OOM costs time as well as memory.
_HEADROOM = 1.1
_HEADROOM_MB = 16
_COMPLETE = -1


class _Run(NamedTuple):
    used_mb: int
    """The peak, or the size if there is none. Unless the run was complete, it needs more."""
    wanted_mb: int
    """A size that should do."""
    seconds: float
    unfinished_index: int
    """The worker whose next run supersedes this one, or _COMPLETE."""


class MemoryHistory(TypedDict):
    """Those of one version."""

    memory: int | None
    """The version's setting."""
    sizes_mb: list[int]
    """What a new worker starts with, and then what to try after each OOM."""
    runs: list[list[float]]
    count: int
    """Of all runs so far. The next three are what it was when each thing was last done."""
    planned: int
    reviewed: int
    resized: int


def memory_history(profile: ProfileState) -> MemoryHistory | None:
    """Those of the version that is launched, if it has any of its own."""
    history: MemoryHistory | None = profile.learnt_memory.get(str(profile.launch_version))
    return history if profile.spec.learn_memory else None


def starting_mb(profile: ProfileState, cap_mb: int) -> int:
    """The size of a new worker."""
    spec = profile.launch_spec
    sizes_mb = _sizes_mb(profile, profile.launch_version, spec.memory)
    return min(sizes_mb[0], cap_mb) if sizes_mb else spec.initial_mb(cap_mb)


def next_memory_mb(worker: Worker, cap_mb: int) -> int:
    """Returns the size of the worker's next container: the profile's starting size, or what its OOMs have earned."""
    return min(max(worker.enlarged_mb, starting_mb(worker.profile, cap_mb)), cap_mb)


def learnt_sizes_mb(profile: ProfileState) -> list[int]:
    """Returns the sizes that the profile has learnt to try, in ascending order. Empty without `learn_memory`."""
    return _sizes_mb(profile, profile.launch_version, profile.launch_spec.memory)


def _sizes_mb(profile: ProfileState, version: int, memory: int | None) -> list[int]:
    """A version that has learnt nothing yet goes by an earlier one, unless its `memory` says otherwise."""
    if not profile.spec.learn_memory:
        return []
    known = [
        int(key) for key, each in profile.learnt_memory.items() if int(key) <= version and each["memory"] == memory
    ]
    history: MemoryHistory | None = profile.learnt_memory[str(max(known))] if known else None
    return history["sizes_mb"] if history else []


class RunSample(NamedTuple):
    cause: Cause
    peak_mb: int
    seconds: float
    grown_mb: int
    """The size that an OOM earns."""


def learn(worker: Worker, container: Container, sample: RunSample, cap_mb: int, increment_mb: int) -> bool:
    """Returns whether the profile has changed."""
    profile = worker.profile
    if container.version not in (profile.version, profile.stable_version):
        return False
    spec = profile.spec if container.version == profile.version else profile.stable_spec or profile.spec
    sizes_mb = _sizes_mb(profile, container.version, spec.memory) or [spec.initial_mb(cap_mb)]
    run = _run_of(worker, container, sample, _rounded(sizes_mb[0], increment_mb))
    if run is None:
        return False

    fresh = MemoryHistory(memory=spec.memory, sizes_mb=sizes_mb, runs=[], count=0, planned=0, reviewed=0, resized=0)
    history: MemoryHistory = profile.learnt_memory.setdefault(str(container.version), fresh)
    for key in profile.learnt_memory.keys() - {str(profile.version), str(profile.stable_version)}:
        del profile.learnt_memory[key]
    runs = history["runs"] = [*(each for each in history["runs"] if each[-1] != worker.index), list(run)][-_HISTORY:]
    history["count"] += 1
    complete = run.unfinished_index == _COMPLETE
    if not complete or is_stale(history["count"] - history["planned"], len(runs)):
        first_mb, *later_mb = _plan([_Run._make(each) for each in runs])
        if not complete:
            first_mb = max(first_mb, sizes_mb[0])  # A lower bound is no reason to go down.
        if sample.cause is not Cause.OUT_OF_MEMORY:
            # A margin alone must not outgrow a size that works: a gang that has just run might never fit again.
            first_mb = min(first_mb, max(sizes_mb[0], container.memory_mb))
        planned = {_rounded(max(each, first_mb), increment_mb) for each in (first_mb, *later_mb)}
        history["sizes_mb"] = sorted(planned)
        history["planned"] = history["count"]
    return True


def _run_of(worker: Worker, container: Container, sample: RunSample, learnt_mb: int) -> _Run | None:
    seconds, size_mb = round(sample.seconds, 3), container.memory_mb
    wanted_mb = math.ceil(sample.peak_mb * _HEADROOM) + _HEADROOM_MB
    if sample.cause is Cause.OUT_OF_MEMORY:
        return _Run(size_mb, sample.grown_mb, seconds, worker.index)
    if not _ran_to_completion(container, sample.cause):
        is_informative = sample.peak_mb and wanted_mb > learnt_mb
        return _Run(sample.peak_mb, wanted_mb, seconds, worker.index) if is_informative else None
    if sample.peak_mb:
        return _Run(sample.peak_mb, wanted_mb, seconds, _COMPLETE)
    # With no peak, all that is known is that its size was enough. That says nothing for a size it never had to earn.
    return _Run(size_mb, size_mb, seconds, _COMPLETE) if size_mb <= learnt_mb or worker.enlarged_mb else None


def _ran_to_completion(container: Container, cause: Cause) -> bool:
    """One that reports being idle has finished its work, if it ever had any."""
    if container.busy is False and (cause is Cause.COMPLETED or container.stop_reason is StopReason.SCALED_DOWN):
        return container.worked
    return cause is Cause.COMPLETED


def _plan(runs: list[_Run]) -> list[float]:
    """A run that was not complete hands its weight on to those that used more, as in the Kaplan-Meier estimator."""
    complete = [run for run in runs if run.unfinished_index == _COMPLETE]
    weights = (
        [weight for _, weight in weighted([(run.used_mb, run.seconds) for run in complete])] if complete else [1.0]
    )
    ordered = sorted(
        [(run.used_mb, False, run.wanted_mb, weight) for run, weight in zip(complete, weights, strict=False)]
        + [(run.used_mb, True, run.wanted_mb, 0.0) for run in runs if run.unfinished_index != _COMPLETE]
    )
    samples, share = [], 1.0
    for position, (_, unfinished, wanted_mb, weight) in enumerate(ordered):
        above = len(ordered) - position - 1
        if not unfinished:
            samples.append((wanted_mb, weight * share))
        elif above:
            share *= 1 + 1 / above
        else:
            samples.append((wanted_mb, statistics.fmean(weights) * share))

    used_mb, unfinished, wanted_mb, _ = ordered[-1]
    largest_mb = max(size_mb for size_mb, _ in samples)
    rungs = best_ladder(samples).rungs
    # Only a measured peak calls for a margin. Beyond the largest, `memory_factor` takes over.
    measured = not unfinished and wanted_mb > used_mb
    last = next(rung for rung in rungs if rung >= largest_mb) if measured else largest_mb
    return [*(rung for rung in rungs if rung < last), last]


def _rounded(size_mb: float, increment_mb: int) -> int:
    step = increment_mb or 1
    return math.ceil(size_mb / step) * step

"""Scores MemorySizer beside three baselines, on Nextflow traces and on synthetic loads. Prints Markdown tables."""

from __future__ import annotations

import argparse
import bisect
import csv
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from autoscaler import MemorySizer
from benchmarks import memory_sizing_loads as loads

CAP_MB = 128 * 1024
SYNTHETIC_REQUEST_MB = 8192
_COLUMNS = ("submit", "memory", "peak_rss", "realtime")


class Sizer(Protocol):
    def recommend(self) -> float: ...
    def after_oom(self, size_mb: float) -> float: ...
    def observe(self, peak_mb: float, seconds: float) -> None: ...


class TaskType(NamedTuple):
    requested_mb: float
    tasks: list[tuple[float, float]]
    """Peaks in MiB and durations in seconds, in the order of submission."""


class Baseline:
    """Starts at a percentile of the earlier peaks, or else at the request, and doubles after a failure."""

    def __init__(self, initial_mb: float, cap_mb: float, share: float = 0, factor: float = 1) -> None:
        self._initial_mb, self._cap_mb, self._share, self._factor = initial_mb, cap_mb, share, factor
        self._peaks: list[float] = []

    def recommend(self) -> float:
        if not self._share or not self._peaks:
            return min(self._initial_mb, self._cap_mb)
        percentile = self._peaks[math.ceil(self._share * len(self._peaks)) - 1]
        return min(math.ceil(percentile * self._factor), self._cap_mb)

    def after_oom(self, size_mb: float) -> float:
        return min(2 * size_mb, self._cap_mb)

    def observe(self, peak_mb: float, seconds: float) -> None:
        bisect.insort(self._peaks, peak_mb)


SIZERS: dict[str, Callable[[float, float], Sizer]] = {
    "Request": Baseline,
    "p95": partial(Baseline, share=0.95),
    "p90 + 15%": partial(Baseline, share=0.9, factor=1.15),
    "MemorySizer": MemorySizer,
}


class Score(NamedTuple):
    gib_hours: float
    ooms_per_task: float


def replay(make: Callable[[float, float], Sizer], types: Iterable[TaskType]) -> Score:
    """Scores a sizer. For a task's whole duration, a success wastes its unused memory and an OOM its whole size."""
    waste, ooms, count = 0.0, 0, 0
    for requested_mb, tasks in types:
        sizer = make(requested_mb, CAP_MB)
        for peak_mb, seconds in tasks:
            size_mb = sizer.recommend()
            while size_mb < min(peak_mb, CAP_MB):
                waste += size_mb * seconds
                ooms += 1
                size_mb = sizer.after_oom(size_mb)
            waste += (size_mb - peak_mb if size_mb >= peak_mb else size_mb) * seconds
            sizer.observe(peak_mb, seconds)
        count += len(tasks)
    return Score(waste / 1024 / 3600, ooms / count)


def read_trace(path: Path) -> list[TaskType]:
    """Reads a raw trace, separated by semicolons, commas or tabs. Rows with no peak or duration are skipped.

    Peaks are rounded up to whole MiB, as a manager reports them.
    """
    with path.open(encoding="utf-8-sig", newline="") as file:
        delimiter = max(";,\t", key=file.readline().count)
        file.seek(0)
        reader = csv.DictReader(file, delimiter=delimiter, restval="")
        if missing := {"process", *_COLUMNS}.difference(reader.fieldnames or ()):
            raise ValueError(f"it has no column {', '.join(sorted(missing))}")
        rows = [
            (row["process"], [float(row[column]) for column in _COLUMNS])
            for row in reader
            if all(row[column] not in ("", "-") for column in _COLUMNS)
        ]
    types: dict[str, TaskType] = {}
    for process, (_, requested, peak, milliseconds) in sorted(rows, key=lambda row: row[1][0]):
        if peak and milliseconds:
            task = math.ceil(peak / 2**20), milliseconds / 1000
            types.setdefault(process, TaskType(requested / 2**20, [])).tasks.append(task)
    if not types:
        raise ValueError("it has no task with a peak and a duration")
    return list(types.values())


def table(workloads: dict[str, Sequence[TaskType]]) -> str:
    lines = [f"| Wasted GiB-hours | {' | '.join(SIZERS)} | To the best baseline | OOMs a task |", "|---" * 7 + "|"]
    ratios = []
    for name, types in workloads.items():
        *baselines, ours = scores = [replay(make, types) for make in SIZERS.values()]
        best = min(baselines)
        ratios.append(ours.gib_hours / best.gib_hours)
        wastes = " | ".join(f"{score.gib_hours:.2f}" for score in scores)
        ooms = f"{ours.ooms_per_task:.2f} against {best.ooms_per_task:.2f}"
        lines.append(f"| {name} | {wastes} | {ratios[-1]:.2f}x | {ooms} |")
    lines.append(f"| Geometric mean | | | | | {statistics.geometric_mean(ratios):.2f}x | |")
    return "\n".join(lines)


def synthetic(seeds: int, count: int) -> dict[str, Sequence[TaskType]]:
    return {
        load: [TaskType(SYNTHETIC_REQUEST_MB, loads.tasks(load, seed, count)) for seed in range(seeds)]
        for load in loads.LOADS
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory_sizing", description=__doc__)
    parser.add_argument(
        "folder", type=Path, nargs="?", help="holds nextflow-*.csv; without it, the loads are synthetic"
    )
    folder = parser.parse_args().folder
    if folder is None:
        print(table(synthetic(seeds=5, count=1000)))
        return
    traces: dict[str, Sequence[TaskType]] = {}
    for path in sorted(folder.glob("nextflow-*.csv")):
        try:
            traces[path.stem.removeprefix("nextflow-")] = read_trace(path)
        except (OSError, ValueError, csv.Error) as error:
            parser.error(f"{path}: {error}")
    if not traces:
        parser.error(f"{folder} holds no file named nextflow-*.csv")
    print(table(traces))


if __name__ == "__main__":
    main()

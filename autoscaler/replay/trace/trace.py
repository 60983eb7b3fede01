"""Reads a plain CSV or a Nextflow trace into tasks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from autoscaler.config.parsers import located
from autoscaler.model.errors import InvalidInput, Reason, quoted
from autoscaler.model.limits import MAX_PROFILES, MAX_SECONDS
from autoscaler.replay.omissions import Omission, Omissions, describe
from autoscaler.replay.trace.quantities import Ambiguous, Quantities, decimal_marks
from autoscaler.replay.trace.table import Table, read_table
from autoscaler.replay.trace.timestamps import Timestamps, are_day_numbers, is_date

_MISSING = frozenset(("", "-", "na", "n/a", "#n/a", "nan", "null", "none"))
_TOTALS = {"total", "total:", "totals", "grand total"}
_NOT_RUN = ("FAILED", "ABORTED", "CACHED", "NEW", "SUBMITTED", "RUNNING")


class Task(NamedTuple):
    submit: float
    """Seconds after the first task's submission."""
    duration: float
    peak_mb: float
    kind: str
    """The task's profile or Nextflow process, as the trace spells it."""
    line: int


@dataclass(frozen=True, slots=True)
class Trace:
    format: str
    tasks: list[Task]
    """The tasks, in order of submission."""
    skipped: list[Omission] = field(default_factory=list)
    requested_mb: dict[str, float] = field(default_factory=dict)
    """By kind, the memory that its first task requested, if the trace records requests."""


class _Format(NamedTuple):
    """A trace format: the column that holds each value, and the units of numbers that have none."""

    name: str
    duration: str
    peak: str
    kind: str
    time_unit: str
    size_unit: str
    status: str = "-"
    request: str = "-"


class _Row(NamedTuple):
    line: int
    submit: str
    duration: str
    peak: str
    kind: str
    status: str
    request: str


def read_trace(path: Path, decimal_mark: str = "") -> Trace:
    """Reads a trace. Unreadable rows are listed in `Trace.skipped`; an ambiguous value raises `InvalidInput`.

    The decimal mark is inferred from the file unless it is given.
    """
    with located(str(path)):
        table = read_table(path)
        form, skipped = _format(table), Omissions()
        tasks, requested_mb = _tasks(_rows(table, form, skipped), table, form, decimal_mark, skipped)
        if not tasks:
            raise InvalidInput("\n".join(["has no task to replay", *map(describe, skipped.values())]))
        tasks.sort(key=itemgetter(0))
        first, last = tasks[0], tasks[-1]
        if last.submit - first.submit > MAX_SECONDS:
            raise InvalidInput(
                f"lines {first.line} and {last.line} are submitted more than the limit of ten years apart; "
                "write all submit times the same way",
                Reason.LIMIT_EXCEEDED,
            )
        # Rounding removes the float error of subtracting two epoch times.
        tasks = [Task(round(task.submit - first.submit, 6), *task[1:]) for task in tasks]
        return Trace(form.name, tasks, list(skipped.values()), requested_mb)


def _format(table: Table) -> _Format:
    columns = table.columns
    if "realtime" in columns or "peak_rss" in columns or {"task_id", "hash"} <= columns.keys():
        # Nextflow's `duration` includes the wait in its own queue, and its `memory` is the request.
        kind = "process" if "process" in columns else "name"
        form = _Format("nextflow", "realtime", "peak_rss", kind, "ms", "b", "status", "memory")
        advice = "add it to trace.fields in the Nextflow configuration"
    else:
        form = _Format("csv", "duration", "memory", "profile", "s", "mb")
        advice = f"its header is {quoted(table.delimiter.join(table.header), 200)}"
    for name in ("submit", form.duration, form.peak):
        if name not in columns:
            raise InvalidInput(f"has no column {name!r}; {advice}")
    return form


def _rows(table: Table, form: _Format, skipped: Omissions) -> list[_Row]:
    width, rows = len(table.header), []
    names = ("submit", form.duration, form.peak, form.kind, form.status, form.request)
    positions = [table.columns[name].position if name in table.columns else -1 for name in names]
    pick, needed = itemgetter(*positions), max(positions) + 1
    for line, cells in table.rows:
        if not any(map(str.strip, cells)) or cells[0].startswith(("# ", "##", "```")) or cells == table.header:
            continue
        if len(cells) < needed:
            skipped.add("with too few cells", line, f"{len(cells)}, where the header has {width}")
        elif len(cells) > width and any(map(str.strip, cells[width:])):
            skipped.add("with too many cells", line, f"put a value that holds {table.delimiter!r} in quotes")
        else:
            cells.append("")  # A column that the trace lacks has position -1, and so reads this cell.
            row = _Row(line, *map(str.strip, pick(cells)))
            if "\n" in row.kind and table.delimiter in row.kind:
                raise InvalidInput(f"line {line}: a quote is left open, and takes in the rows after it")
            rows.append(row)
            last_cells = cells
    if len(rows) > 1 and {rows[-1].kind.lower(), last_cells[0].strip().lower()} & _TOTALS:
        skipped.add("with totals", rows.pop().line)
    return rows


def _tasks(
    rows: list[_Row], table: Table, form: _Format, decimal_mark: str, skipped: Omissions
) -> tuple[list[Task], dict[str, float]]:
    """Parses the rows. Returns the tasks, and the first memory request of each kind."""
    dates = {row.submit for row in rows if is_date(row.submit)}
    quantities = Quantities(decimal_mark or _decimal_mark(rows, dates, table.delimiter))
    if not table.columns["submit"].unit and are_day_numbers(row.submit for row in rows):
        raise InvalidInput(
            f"line {rows[0].line}: submit: {quoted(rows[0].submit)} may be seconds, or a spreadsheet's date; "
            "name the column submit_seconds or submit_days"
        )
    timestamps = Timestamps(dates, quantities, table.columns["submit"].unit or form.time_unit)
    time_unit = table.columns[form.duration].unit or form.time_unit
    size_unit = table.columns[form.peak].unit or form.size_unit
    readers: tuple[tuple[str, Callable[[str], float]], ...] = (
        ("submit", timestamps.seconds),
        (form.duration, lambda cell: quantities.seconds(cell, time_unit)),
        (form.peak, lambda cell: quantities.size_mb(cell, size_unit)),
    )
    tasks, requests = [], {}
    kinds: dict[str, str] = {}
    for row in rows:
        if row.status.upper() in _NOT_RUN:
            skipped.add(f"with the status {row.status.upper()}", row.line)
        elif numbers := _numbers(row, readers, skipped):
            # Nextflow's `name` is the process, then a tag in brackets.
            kind = row.kind.partition("(")[0] if form.kind == "name" else row.kind
            kind = " ".join(kind.split()) or "default"
            tasks.append(Task(numbers[0], numbers[1], numbers[2], kinds.setdefault(kind, kind), row.line))
            if len(kinds) > MAX_PROFILES:
                message = f"line {row.line}: more than the limit of {MAX_PROFILES:,} kinds of task"
                raise InvalidInput(message, Reason.LIMIT_EXCEEDED)
            if row.request.lower() not in _MISSING:
                requests[row.line] = row.request

    requested_mb: dict[str, float] = {}
    for task in sorted(tasks) if requests else ():
        if task.kind not in requested_mb and task.line in requests:
            try:
                unit = table.columns[form.request].unit or form.size_unit
                requested_mb[task.kind] = quantities.size_mb(requests[task.line], unit)
            except InvalidInput:
                continue  # The task can be replayed without its memory request.
    return tasks, requested_mb


def _decimal_mark(rows: list[_Row], dates: set[str], delimiter: str) -> str:
    """Infers the trace's decimal mark. Returns an empty string if the cells do not show it."""
    marks = decimal_marks(cell for row in rows for cell in row[1:4] if cell not in dates)
    if marks:
        return marks.pop() if len(marks) == 1 else ""
    # Semicolon-separated files come from locales in which 1.234 may mean 1234.
    commas = any("," in cell and cell not in dates for row in rows for cell in row[1:4])
    return "" if commas or delimiter == ";" else "."


def _numbers(row: _Row, readers: tuple[tuple[str, Callable[[str], float]], ...], skipped: Omissions) -> list[float]:
    """Returns a row's submit time, duration and peak, or an empty list if the row is skipped."""
    numbers = []
    for (column, read), cell in zip(readers, row[1:4], strict=True):
        try:
            numbers.append(read(cell))
        except Ambiguous as error:
            raise InvalidInput(f"line {row.line}: {column}: {error}") from None
        except InvalidInput as error:
            if cell.lower() in _MISSING:
                skipped.add(f"with no {column}", row.line)
            else:
                skipped.add(f"with an unreadable {column}", row.line, str(error))
            return []
    return numbers

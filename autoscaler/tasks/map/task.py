"""One input's command as a task: how it is sent, and how its output and exit are taken."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import NamedTuple, Protocol

from autoscaler.config.profile import ResolvedProfile
from autoscaler.config.units import format_size
from autoscaler.core.memory.heap import Plateau, judge_heap
from autoscaler.core.policy.exits import Cause, diagnose
from autoscaler.core.policy.last_words import RuntimeOom
from autoscaler.managers.scripts import has_sized_limit
from autoscaler.managers.tails import TAIL_BYTES, OutputTail, last_words
from autoscaler.model.errors import AutoscalerError, Reason, TaskFailed
from autoscaler.model.protocol import ContainerExit
from autoscaler.tasks.connection import Connection
from autoscaler.tasks.map.journal import InputKey
from autoscaler.tasks.map.spool import AttemptOutput, Spool
from autoscaler.tasks.map.template import Template
from autoscaler.tasks.pool import PROFILE, TaskPool
from autoscaler.tasks.task import FATAL_CODE, Attempt, Ending, Task
from autoscaler.tasks.wire import COMMAND_EXIT, Kind, Message

_COMPLETED = Ending(Cause.COMPLETED)


class Result(NamedTuple):
    """How an input has ended, or how its latest attempt did."""

    number: int
    value: bytes
    submitted_at: float
    attempts: int
    attempt: Attempt
    exit_status: int | None
    """None if the command ended with its worker."""
    stderr_tail: str


class TaskOwner(Protocol):
    """What the tasks of one job share, and where they report. Each method is called on the dispatcher's thread."""

    pool: TaskPool
    template: Template
    spool: Spool
    spec: ResolvedProfile
    manager_sees_oom_kills: bool
    is_stopping: bool

    def started(self, retried: Result | None, memory_mb: int) -> None: ...

    def succeeded(self, result: Result, key: InputKey | None, output: AttemptOutput) -> None: ...

    def failed(self, result: Result) -> None: ...

    def stop(self, error: Exception) -> None: ...


class CommandTask(Task):
    __slots__ = (
        *("_attempts", "_could_start", "_exit_status", "_job", "_key", "_last", "_number", "_output", "_plateau"),
        *("_started_mb", "_submitted_at", "_tails", "_value"),
    )

    def __init__(self, job: TaskOwner, number: int, value: bytes, key: InputKey | None, submitted_at: float) -> None:
        super().__init__()
        self._job = job
        self._number = number
        self._value = value
        self._key = key
        self._submitted_at = submitted_at
        self._attempts = 0
        self._last: Result | None = None
        self._output: AttemptOutput | None = None
        self._tails: tuple[OutputTail, OutputTail] | None = None
        """The ends of the current attempt's stderr and stdout."""
        self._started_mb = 0
        self._plateau: Plateau | None = None
        self._exit_status: int | None = None
        self._could_start = True

    def start(self, connection: Connection, memory_mb: int) -> bool:
        job = self._job
        if job.is_stopping:
            return False
        if connection.memory_mb != memory_mb:
            connection.memory_mb = memory_mb
            connection.send(Kind.VARIABLES, [b"\0".join(job.template.variables(job.spec.env_template, memory_mb))])
        connection.send(Kind.COMMAND, [job.template.expand(self._value, self._number, memory_mb)])
        self._attempts += 1
        self._output, self._exit_status, self._started_mb = AttemptOutput(job.spool), None, memory_mb
        self._tails = None
        job.started(self._last, memory_mb)
        return True

    def receive(self, message: Message, spec: ResolvedProfile) -> Ending | None:
        if message.kind == Kind.EXITED:
            return self._judge_exit(message, spec)
        if message.kind == Kind.OUT_OF_MEMORY:
            return Ending(Cause.OUT_OF_MEMORY)
        is_stderr = message.kind == Kind.STDERR
        self._tails = stderr, stdout = self._tails or (OutputTail(), OutputTail())
        if is_stderr:
            stderr.add(message.body)
        else:
            stdout.add(message.body[-TAIL_BYTES:])
        try:
            if self._output:
                self._output.write(message.body, stderr=is_stderr)
        except AutoscalerError as unwritable:
            self._output = None
            self._job.stop(unwritable)
        return None

    def _judge_exit(self, message: Message, spec: ResolvedProfile) -> Ending:
        status, worker_sees_oom_kills = COMMAND_EXIT.unpack_from(message.body)
        self._exit_status = status
        if launch_failure := message.body[COMMAND_EXIT.size :]:
            # A retry cannot help, so for the queue the task is complete, as is a call that raised an exception.
            self._could_start = False
            why = launch_failure.decode(errors="backslashreplace")
            return Ending(Cause.COMPLETED, f"could not be launched ({why})")
        if not status:
            self._tails = None
            return _COMPLETED
        # Whichever of the two sees OOM kills would have ended this attempt for one.
        out_of_memory = False if worker_sees_oom_kills or self._job.manager_sees_oom_kills else None
        exit = ContainerExit(
            status, out_of_memory=out_of_memory, peak_mb=message.number, stderr_tail=self._stderr_text()
        )
        cause, runtime_oom, is_fatal = diagnose(exit, None, spec)
        if runtime_oom:
            return self._judge_heap(runtime_oom, exit, spec)
        return Ending(cause, f"exited with code {status}{FATAL_CODE if is_fatal else ''}", is_fatal)

    def _judge_heap(self, oom: RuntimeOom, exit: ContainerExit, spec: ResolvedProfile) -> Ending:
        cap_mb = self._job.pool.status(workers=False).profiles[PROFILE].cap_mb
        spec = replace(spec, command=tuple(os.fsdecode(self._job.template.command).split("\0")))
        launched = os.fsdecode(self._job.template.expand(self._value, self._number, self._started_mb)).split("\0")
        exit = replace(exit, has_sized_limit=has_sized_limit(launched, spec.cwd))
        heap = judge_heap(self._plateau, oom, exit, self._started_mb, cap_mb, spec)
        self._plateau = heap.plateau
        description = f"ran out of memory at {format_size(self._started_mb)} (exit code {self._exit_status})"
        if heap.is_fixed:
            description += f", and growing has not helped: {heap.advice}"
        return Ending(Cause.OUT_OF_MEMORY, description, heap=heap)

    def finish(self, attempt: Attempt) -> None:
        if not self._could_start:
            self._job.failed(self._result(attempt._replace(cause=Cause.CRASHED)))
        elif self._output:  # Otherwise some of its output is lost, so a later run must repeat it.
            self._job.succeeded(self._result(attempt), self._key, self._output)

    def discard(self, attempt: Attempt) -> None:
        output, self._output, self._last = self._output, None, self._result(attempt)
        try:
            if output:
                output.discard()
        except AutoscalerError as unwritable:
            self._job.stop(unwritable)

    def fail(self, error: TaskFailed) -> None:
        if error.reason is Reason.TASK_FAILED and self._last:
            self._job.failed(self._last)
        elif not self._job.is_stopping:  # The fault is the pool's, and every other input would meet it too.
            self._job.stop(error)

    def cancel(self) -> None:
        """Does nothing, since inputs are given up only all together, when their job stops."""

    def drop_if_cancelled(self) -> bool:
        return self._job.is_stopping

    def _result(self, attempt: Attempt) -> Result:
        return Result(
            self._number,
            self._value,
            self._submitted_at,
            self._attempts,
            attempt,
            self._exit_status,
            self._stderr_text(),
        )

    def _stderr_text(self) -> str:
        return last_words(*self._tails).decode(errors="backslashreplace") if self._tails else ""

"""One input's command as a task: how it is sent, and how its output and exit are taken."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from autoscaler.config.profile import ResolvedProfile
from autoscaler.core.policy.exits import Cause, classify
from autoscaler.model.errors import AutoscalerError, Reason, TaskFailed
from autoscaler.model.protocol import ContainerExit
from autoscaler.tasks.connection import Connection
from autoscaler.tasks.map.journal import InputKey
from autoscaler.tasks.map.spool import AttemptOutput, Spool
from autoscaler.tasks.map.template import Template
from autoscaler.tasks.task import Attempt, Task
from autoscaler.tasks.wire import COMMAND_EXIT, Kind, Message

_STDERR_TAIL_BYTES = 2048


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
        *("_attempts", "_could_start", "_exit_status", "_job", "_key", "_last", "_number", "_output", "_stderr_tail"),
        *("_submitted_at", "_value"),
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
        self._stderr_tail = b""
        self._exit_status: int | None = None
        self._could_start = True

    def start(self, connection: Connection, memory_mb: int) -> bool:
        job = self._job
        if job.is_stopping:
            return False
        connection.send(Kind.COMMAND, [job.template.expand(self._value, self._number, memory_mb)])
        self._attempts += 1
        self._output, self._stderr_tail, self._exit_status = AttemptOutput(job.spool), b"", None
        job.started(self._last, memory_mb)
        return True

    def receive(self, message: Message) -> tuple[Cause, str] | None:
        if message.kind == Kind.EXITED:
            return self._judge_exit(message.body)
        if message.kind == Kind.OUT_OF_MEMORY:
            return Cause.OUT_OF_MEMORY, "ran out of memory"
        if is_stderr := message.kind == Kind.STDERR:
            self._stderr_tail = (self._stderr_tail + message.body)[-_STDERR_TAIL_BYTES:]
        try:
            if self._output:
                self._output.write(message.body, stderr=is_stderr)
        except AutoscalerError as unwritable:
            self._output = None
            self._job.stop(unwritable)
        return None

    def _judge_exit(self, body: bytes | bytearray) -> tuple[Cause, str]:
        status, worker_sees_oom_kills = COMMAND_EXIT.unpack_from(body)
        self._exit_status = status
        if launch_failure := body[COMMAND_EXIT.size :]:
            # A retry cannot help, so for the queue the task is complete, as is a call that raised an exception.
            self._could_start = False
            return Cause.COMPLETED, f"could not be launched ({launch_failure.decode(errors='backslashreplace')})"
        # Whichever of the two sees OOM kills would have ended this attempt for one.
        out_of_memory = False if worker_sees_oom_kills or self._job.manager_sees_oom_kills else None
        exit = ContainerExit(status, out_of_memory=out_of_memory, stderr_tail=self._stderr_text())
        return classify(exit, None, self._job.spec), f"exited with code {status}" if status else ""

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
        return self._stderr_tail.decode(errors="backslashreplace")

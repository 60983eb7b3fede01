"""The thread that runs a queue of tasks on a pool. It owns the workers' connections, and ends the pool."""

from __future__ import annotations

import logging
import math
import selectors
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress

from autoscaler.controller.resource_manager.process import RESUME_INTERVAL
from autoscaler.core.policy.exits import Cause
from autoscaler.model.errors import AutoscalerError, Reason, TaskFailed
from autoscaler.model.events import EventKind
from autoscaler.model.limits import MAX_PICKLE_BYTES
from autoscaler.model.protocol import Outcome
from autoscaler.tasks.capacity import CapacityManager
from autoscaler.tasks.connection import Connection
from autoscaler.tasks.pool import PROFILE, TaskPool
from autoscaler.tasks.scheduler import TaskScheduler, TaskWorker
from autoscaler.tasks.sizes import WorkerSizes
from autoscaler.tasks.task import Task
from autoscaler.tasks.wire import VERSION, Kind, Message

_SECONDS_TO_AUTHENTICATE = 30.0
_SECONDS_TO_EXIT = 2.0
_ACCEPT_RETRY_SECONDS = 0.05
_LONGEST_WAIT = 3600.0

log = logging.getLogger("autoscaler")

Setup = Callable[[], tuple[Kind, Sequence[bytes]]]
"""Returns the first message to a worker, which tells it what kind of task it is to run."""


class Dispatcher:
    """Starts the pool, and runs tasks on it until `close` or `abort`. Any thread may call it."""

    def __init__(
        self, pool: TaskPool, setup: Setup, *, max_tasks_per_child: int | None = None, task_timeout: float | None = None
    ) -> None:
        self._pool = pool
        self._setup = setup
        self._workers: dict[Connection, TaskWorker] = {}
        self._unauthenticated: dict[Connection, float] = {}
        self._wants_tasks = True
        self._is_closed = False
        self._is_aborted = False
        self._ended = threading.Event()
        self._final_error: TaskFailed | None = None
        self._stop_error: AutoscalerError | None = None
        self._thread = threading.Thread(target=self._run, name="autoscaler-tasks", daemon=True)
        with ExitStack() as cleanup:
            cleanup.callback(pool.end, Outcome.FAILED)
            listener = pool.listener
            profile = pool.status(workers=False).profiles[PROFILE]
            sizes = WorkerSizes(profile.memory_mb, profile.cap_mb, learns=pool.learn_memory)
            self._scheduler = TaskScheduler(pool, sizes, max_tasks_per_child, task_timeout)
            self._capacity = CapacityManager(pool, self._scheduler, sizes)
            self._selector = selectors.DefaultSelector()
            self._wakeups, self._waker = socket.socketpair()
            for each in (self._wakeups, self._waker):
                each.setblocking(False)
            for each in (self._wakeups, listener):
                self._selector.register(each, selectors.EVENT_READ)
            self._event_feed = pool._transport().events(0, follow=True)
            self._request_events()
            self._thread.start()
            cleanup.pop_all()

    def submit(self, task: Task) -> None:
        """Queues a task. If the dispatcher has failed, so does the task, on the caller's thread."""
        queue = self._scheduler.queue
        queue.append(task)
        if self._wants_tasks:
            self._wants_tasks = False
            self._wake()
        if self._final_error:
            self._fail_late_tasks(self._final_error)

    def cancel_queued(self) -> None:
        """Cancels the tasks that have never started."""
        for task in self._scheduler.queue.copy():
            task.cancel()
        self._wake()

    def close(self) -> None:
        """Ends the pool once all tasks have ended. It takes no lock, so a finalizer may call it."""
        self._is_closed = True
        self._wake()

    def abort(self) -> None:
        """Ends the pool now. Tasks that have not ended fail with the cause "stopped"."""
        self._is_aborted = True
        self._wake()

    def wait(self) -> None:
        """Waits until the pool has ended, unless called from a task's callback. Raises if workers may be left."""
        if threading.current_thread() is not self._thread:
            # The last tasks may need workers, which a suspended manager would never start.
            while not self._ended.wait(RESUME_INTERVAL):
                self._pool._start().resume_manager()
        error, self._stop_error = self._stop_error, None
        if error:
            raise error

    def _wake(self, _: object = None) -> None:
        with suppress(OSError):  # The socket is full, so a wake-up is due anyway; or the thread has ended.
            self._waker.send(b"\0")

    def _run(self) -> None:
        error = TaskFailed("the task was stopped with its pool", Cause.STOPPED.value, Reason.POOL_STOPPED)
        outcome = Outcome.FAILED
        try:
            while not (self._is_aborted or (self._is_closed and not self._scheduler.has_tasks)):
                self._step()
            if not self._is_aborted:
                self._let_workers_exit()
            outcome = Outcome.KILLED if self._is_aborted else Outcome.SUCCEEDED
        except AutoscalerError as fault:
            error = TaskFailed(f"the pool has failed: {fault}", Cause.LOST.value, fault.reason)
        except BaseException as fault:
            log.exception("The task dispatcher failed")
            error = TaskFailed(f"the task dispatcher failed: {fault!r}", Cause.LOST.value, Reason.INTERNAL)
        finally:
            try:
                self._end(error, outcome)
            finally:
                self._ended.set()

    def _end(self, error: TaskFailed, outcome: Outcome) -> None:
        with closing(self._selector), self._wakeups, self._waker:
            try:
                self._pool.end(outcome)
            except AutoscalerError as workers_left:
                log.error("%s", workers_left)
                self._stop_error = workers_left
            finally:
                for connection in (*self._workers, *self._unauthenticated):
                    connection.close()
                self._scheduler.fail_all(error)
                self._final_error = error
                self._fail_late_tasks(error)

    def _fail_late_tasks(self, error: TaskFailed) -> None:
        with suppress(IndexError):
            while True:
                self._scheduler.queue.popleft().fail(TaskFailed(str(error), error.cause, error.reason))

    def _step(self) -> None:
        scheduler, capacity, now = self._scheduler, self._capacity, time.monotonic()
        if now >= capacity.next_review:
            capacity.review(now)
        # Set before the queue is looked at, so that no task can come unnoticed. While every worker is busy, a new task
        # changes nothing, and waking for each would slow `submit`.
        self._wants_tasks = True
        scheduler.assign()
        capacity.follow_demand(now)
        if not (scheduler.idle or capacity.can_grow):
            self._wants_tasks = False
        if not self._is_closed or scheduler.has_tasks:
            self._poll(min(capacity.next_review, scheduler.timeouts.earliest() or math.inf) - now)
            # By the time before the poll, since a result may have come unread while a slow callback ran.
            scheduler.stop_overdue_tasks(now)

    def _let_workers_exit(self) -> None:
        """Gives the workers a moment to exit by themselves, so that they run their exit handlers and flush files."""
        leaving = [worker for worker in self._scheduler.workers.values() if worker.ready_at is not None]
        for worker in leaving:
            self._scheduler.dismiss(worker)
        deadline, remaining = time.monotonic() + _SECONDS_TO_EXIT, self._scheduler.workers
        while any((each.name, each.attempt) in remaining for each in leaving) and time.monotonic() < deadline:
            self._poll(deadline - time.monotonic())

    def _poll(self, timeout: float) -> None:
        is_woken = False
        for key, ready_for in self._selector.select(min(timeout, _LONGEST_WAIT)):
            if connection := key.data:
                if ready_for & selectors.EVENT_WRITE:
                    connection.resume_sending()
                if ready_for & selectors.EVENT_READ:
                    self._read(connection)
            elif key.fileobj is self._wakeups:
                is_woken = bool(self._wakeups.recv(4096))
            elif isinstance(key.fileobj, socket.socket):
                self._accept(key.fileobj)
        if is_woken and self._events.done():
            self._take_events()

    def _accept(self, listener: socket.socket) -> None:
        now = time.monotonic()
        for connection, deadline in list(self._unauthenticated.items()):
            if deadline < now:
                connection.close()
                del self._unauthenticated[connection]
        try:
            connected, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # Out of descriptors. The worker waits in the listener's queue.
            log.warning("Cannot accept a worker's connection: %s", error)
            time.sleep(_ACCEPT_RETRY_SECONDS)
            return
        self._unauthenticated[Connection(connected, self._selector)] = now + _SECONDS_TO_AUTHENTICATE

    def _read(self, connection: Connection) -> bool:
        """Reads from a connection once, and returns whether there was anything to read."""
        messages = connection.receive()
        for message in messages or ():
            if worker := self._workers.get(connection):
                self._scheduler.receive(worker, message)
            elif connection.is_open:
                self._authenticate(connection, message)
        if not connection.is_open:
            self._unauthenticated.pop(connection, None)
            if worker := self._workers.pop(connection, None):
                self._scheduler.disconnected(worker)
        return messages is not None

    def _authenticate(self, connection: Connection, hello: Message) -> None:
        """Admits the first connection with an attempt's token. Until then, nothing that it sends is unpickled."""
        bearer = self._pool.authenticate(hello.body.decode(errors="replace")) if hello.kind == Kind.HELLO else None
        if not bearer or bearer in self._scheduler.workers:
            refusal = "the token is wrong, or is in use"
        elif hello.number != VERSION:
            refusal = "its version of autoscaler cannot work with the driver's; install the same one on both"
        else:
            del self._unauthenticated[connection]
            connection.largest_body_bytes = 2 * MAX_PICKLE_BYTES  # An exception comes with its traceback.
            self._workers[connection] = self._scheduler.workers[bearer] = TaskWorker(*bearer, connection)
            connection.send(*self._setup())
            return
        connection.send(Kind.REFUSED, [refusal.encode()])
        connection.close()

    def _request_events(self) -> None:
        self._events = self._event_feed.next_batch()
        self._events.add_done_callback(self._wake)

    def _take_events(self) -> None:
        events = self._events.result()
        if not events:
            raise AutoscalerError("it has been stopped", Reason.POOL_STOPPED)
        self._request_events()
        for event in events:
            if event.kind == EventKind.GAP:
                raise AutoscalerError(f"its driver fell behind, and {event.message}")
            # A socket that was deleted is replaced, and a notice says so.
            if event.kind == EventKind.NOTICE and (listener := self._pool.listener) not in self._selector.get_map():
                self._selector.register(listener, selectors.EVENT_READ)
            if event.kind == EventKind.FAILED:
                self._capacity.worker_failed(event)
            elif worker := self._scheduler.workers.get((event.worker, event.attempt)):
                # A result may still be in the socket, and its task must not run again.
                while event.kind == EventKind.EXITED and self._read(worker.connection):
                    pass
                self._scheduler.observe(event, worker)
                if not worker.connection.is_open:
                    self._workers.pop(worker.connection, None)

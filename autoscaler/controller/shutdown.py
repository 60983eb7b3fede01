"""Stops a pool's workers and ends its application, even if the manager dies or stalls meanwhile."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import tenacity

from autoscaler.controller.controller import Controller, Notice, Stop
from autoscaler.controller.loop import Loop
from autoscaler.controller.resource_manager.client import ManagerClient
from autoscaler.controller.resource_manager.process import RESUME_INTERVAL, EmbeddedManager
from autoscaler.controller.resource_manager.threads import ManagerConnection
from autoscaler.model.errors import AutoscalerError, Reason
from autoscaler.model.protocol import Capability, Outcome, Session
from autoscaler.rpc.errors import is_retryable

_TIME_TO_DIE = 10.0
_TIME_TO_RECONNECT = 5.0
# One call can also time out because this process was suspended.
_FAILED_CALLS_IN_A_STALL = 2


@dataclass(frozen=True)
class Shutdown:
    """The steps that stop one running pool. The caller closes the parts afterwards."""

    controller: Controller
    loop: Loop
    client: ManagerClient
    connection: ManagerConnection
    embedded: EmbeddedManager | None
    """The pool's own manager process; None if the manager is remote."""
    pool_name: str
    has_state_dir: bool

    def run(self, outcome: Outcome, read_last_output: Callable[[], None] | None = None) -> None:
        """Stops every worker, and finishes the application. An interruption kills the workers without their grace.

        `outcome` is the client program's own. If a worker has failed, a success is reported as a failure.
        `read_last_output` is called last, and may take any time while the manager answers.
        """
        fault = self.controller.workforce.fault
        if self.embedded and not (fault and fault.reason is Reason.STALE_EPOCH):
            self.embedded.stop_launching()
        is_reading = threading.Event()
        with self._watching_for_stall(is_reading):
            self._stop_workers(outcome)
            if read_last_output:
                is_reading.set()
                read_last_output()

    @contextmanager
    def _watching_for_stall(self, is_reading: threading.Event) -> Iterator[None]:
        """Resumes the pool's own manager if it is suspended, and ends the output's stream, which has no deadline."""
        is_over = threading.Event()

        def watch() -> None:
            failures = 0
            while not is_over.wait(RESUME_INTERVAL):
                if self.embedded:
                    self.embedded.resume()
                failures = failures + 1 if is_reading.is_set() and not self._manager_answers() else 0
                if failures == _FAILED_CALLS_IN_A_STALL:
                    self.client.close()

        with suppress(RuntimeError):  # Some versions of Python start no thread once the program is exiting.
            threading.Thread(target=watch, name="autoscaler-stop", daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    def _manager_answers(self) -> bool:
        try:
            self.client.inventory("")  # No application has this id, so the manager refuses at once.
        except AutoscalerError as error:
            return not is_retryable(error)
        return True

    def _stop_workers(self, outcome: Outcome) -> None:
        has_failed = self.loop.ask(self._has_failed)
        self.loop.tell(Stop())
        timeout = self.loop.ask(self._longest_grace).result() + _TIME_TO_DIE
        try:
            if has_failed.result() and outcome is Outcome.SUCCEEDED:
                outcome = Outcome.FAILED
            self.loop.ask(self._can_finish, timeout, lambda _: False).result()
        except BaseException:
            with suppress(AutoscalerError):
                self._finish(Outcome.KILLED, kill=True, timeout=_TIME_TO_DIE)
            raise
        self._finish(outcome, kill=False, timeout=timeout)

    def _has_failed(self, now: float) -> bool:
        workforce = self.controller.workforce
        return bool(workforce.fault) or any(profile.failed for profile in workforce.ledger.all_profiles())

    def _longest_grace(self, now: float) -> float:
        return max((profile.spec.grace for profile in self.controller.workforce.ledger.all_profiles()), default=0.0)

    def _can_finish(self, now: float) -> bool | None:
        """True once the containers are gone, or the controller can no longer stop them. None keeps waiting."""
        workforce = self.controller.workforce
        return bool(not workforce.ledger.owners or workforce.fault or self.controller.store_failure) or None

    def _finish(self, outcome: Outcome, *, kill: bool, timeout: float) -> None:
        """Ends the application, or else closes the client, since a stream of its output would then never end."""

        def finish(session: Session | None) -> None:
            session = session or self._register_again()
            try:
                self.client.finish(session, kill=kill, timeout=timeout, outcome=outcome)
            except AutoscalerError:
                if kill or time.monotonic() < give_up_at:
                    raise
                # The grace is over. The deadline may have passed only because this process was suspended.
                self.client.finish(session, kill=True, timeout=_TIME_TO_DIE, outcome=outcome)

        # A manager that does not own its nodes runs containers on a cluster, where they outlive it. If it has died, a
        # new manager must be told to end them.
        info = self.controller.workforce.cluster.manager
        on_cluster = bool(info.kind) and Capability.OWN_NODES not in info.capabilities
        session = self.connection.session
        self.connection.close()
        give_up_at = time.monotonic() + timeout
        try:
            try:
                if session or on_cluster:
                    finish(session)
                else:
                    self.client.close()
            except AutoscalerError as error:
                # The manager's lock does not show whether it died: a dying manager holds the lock a little longer,
                # and a new one may have taken it already.
                has_died = self.embedded and is_retryable(error) and time.monotonic() < give_up_at
                if not (on_cluster and (has_died or error.reason is Reason.UNKNOWN_SESSION)):
                    raise
                finish(None)
        except AutoscalerError as error:
            self.client.close()
            if self.embedded and not on_cluster and is_retryable(error) and time.monotonic() >= give_up_at:
                self._kill_stalled_manager(self.embedded)
            self._report_workers_left(error, on_cluster)

    def _kill_stalled_manager(self, manager: EmbeddedManager) -> None:
        self.loop.tell(Notice("the manager does not answer, so it is killed, with its workers"))
        if not manager.end(kill=True):
            message = f"workers of {self.pool_name} did not end on SIGKILL; the next run will try again"
            raise AutoscalerError(message, Reason.WORKERS_LEFT)

    def _register_again(self) -> Session:
        last_id = self.controller.workforce.ledger.last_container_id
        registration = replace(self.controller.registration, last_container_id=last_id, revive=False)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_retryable),
            wait=tenacity.wait_fixed(0.1),
            stop=tenacity.stop_after_delay(_TIME_TO_RECONNECT),
            reraise=True,
        )
        for attempt in retrying:
            if self.embedded:
                self.embedded.ensure_running()
            with attempt:
                session = self.client.register(registration)[0]
        return session

    def _report_workers_left(self, error: AutoscalerError, on_cluster: bool) -> None:
        """Raises WORKERS_LEFT if `error`, from finishing the application, may have left workers running."""
        if not self.controller.workforce.ledger.owners or error.reason is Reason.STALE_EPOCH:
            return
        if not self.embedded:
            if error.reason is Reason.UNAVAILABLE or (on_cluster and error.reason is not Reason.APPLICATION_ENDED):
                message = f"{error}; its workers will end when the lease runs out"
                raise AutoscalerError(message, Reason.WORKERS_LEFT) from None
        # The pool's own manager ends its containers as it exits. That can fail only on a cluster.
        elif on_cluster and not self.embedded.end():
            kind = self.controller.workforce.cluster.manager.kind
            remedy = "start the pool again and stop it" if self.has_state_dir else "end them with its own tools"
            message = f"{error}; workers of {self.pool_name} may still run on {kind}; once it answers, {remedy}"
            raise AutoscalerError(message, Reason.WORKERS_LEFT) from None

"""Stops a pool's workers and ends its application, even if the manager dies meanwhile."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass, replace

import tenacity

from autoscaler.controller.controller import Controller, Stop
from autoscaler.controller.loop import Loop
from autoscaler.controller.resource_manager.client import ManagerClient
from autoscaler.controller.resource_manager.process import EmbeddedManager
from autoscaler.controller.resource_manager.threads import ManagerConnection
from autoscaler.model.errors import AutoscalerError, Reason
from autoscaler.model.protocol import Capability, Outcome, Session
from autoscaler.rpc.errors import is_retryable

_TIME_TO_DIE = 10.0
_TIME_TO_RECONNECT = 5.0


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

    def run(self, outcome: Outcome) -> None:
        """Stops every worker, and finishes the application. An interruption kills the workers without their grace.

        `outcome` is the client program's own. If a worker has failed, a success is reported as a failure.
        """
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
        def finish(session: Session | None) -> None:
            self.client.finish(session or self._register_again(), kill=kill, timeout=timeout, outcome=outcome)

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
            except AutoscalerError as error:
                # The manager's lock does not show whether it died: a dying manager holds the lock a little longer,
                # and a new one may have taken it already.
                has_died = self.embedded and is_retryable(error) and time.monotonic() < give_up_at
                if not (on_cluster and (has_died or error.reason is Reason.UNKNOWN_SESSION)):
                    raise
                finish(None)
        except AutoscalerError as error:
            self._report_workers_left(error, on_cluster)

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

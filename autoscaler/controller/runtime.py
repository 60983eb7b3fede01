"""Puts a controller together with its store, manager and threads, and takes them apart again."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random

from autoscaler.controller.controller import Controller
from autoscaler.controller.courier import Courier
from autoscaler.controller.dispatch import Dispatch
from autoscaler.controller.embedded_manager import EmbeddedManager
from autoscaler.controller.inputs import Stop
from autoscaler.controller.loop import Loop
from autoscaler.controller.manager_client import ManagerClient
from autoscaler.controller.probes import Prober
from autoscaler.controller.state_folder import open_store
from autoscaler.controller.store import NoStore, Store
from autoscaler.controller.worker_reports import WorkerReports
from autoscaler.core.errors import AutoscalerError, Reason
from autoscaler.core.manager_settings import Endpoint, ManagerSettings
from autoscaler.core.profile import Definition
from autoscaler.wire.embedding import holder

DEFAULT_LEASE = 600.0
_LEASE_WITHOUT_STATE = 30.0
_TIME_TO_CONNECT = 10.0
# Our own manager may have to end, sweep up and start again first.
_TIME_TO_CONNECT_TO_OUR_OWN = 60.0
_TIME_FOR_A_SNAPSHOT = 120.0
_MANAGER_FOLDER = "manager"
_TIME_TO_DIE = 10.0


@dataclass(frozen=True)
class PoolConfig:
    name: str
    definitions: Mapping[str, Definition]
    manager: ManagerSettings
    state_dir: Path | None = None


class Runtime:
    """Once made, it is in step with its manager. End it with `stop` or `detach`."""

    def __init__(self, config: PoolConfig) -> None:
        self._embedded: EmbeddedManager | None = None
        self._run_dir: Path | None = None
        self._keeps_workers = config.state_dir is not None
        with ExitStack() as cleanup:
            store = cleanup.enter_context(closing(_open_store(config)))
            self.controller = Controller(config.name, config.definitions, store, _lease(config), Random())
            endpoint = self._find_manager(config)
            cleanup.callback(self._let_go_of_manager)
            self._revive_manager()
            self.loop = Loop(self.controller)
            self.manager = ManagerClient(endpoint)
            self._courier = Courier(self.manager, self.controller.registration, self.loop.tell, self._revive_manager)
            prober = cleanup.enter_context(closing(Prober(self.loop.execute)))
            reports = WorkerReports(self.controller, self.loop.execute, config.state_dir, self._run_dir)
            cleanup.callback(reports.close)
            for step in reversed((self._courier.close, self.manager.close, self._courier.join, self.loop.close)):
                cleanup.callback(step)
            self.loop.start(Dispatch(self._courier, prober, reports))
            self._courier.start()
            self._wait_for_start(config)
            self._cleanup = cleanup.pop_all()

    @property
    def application_id(self) -> str:
        return self.controller.registration.application_id

    def stop(self, before_closing: Callable[[], None] | None = None) -> None:
        """Ends every worker, then the manager if it is ours. An interruption cuts the workers' grace short."""
        with self._cleanup:
            self._keeps_workers = False
            self.loop.tell(Stop())
            patience = self.loop.ask(self._longest_grace).result() + _TIME_TO_DIE
            try:
                self.loop.ask(self._can_finish, patience, lambda _: False).result()
            except BaseException:
                with suppress(AutoscalerError):
                    self._finish(kill=True, timeout=_TIME_TO_DIE)
                raise
            self._finish(kill=False, timeout=patience)
            if before_closing:
                before_closing()

    def detach(self) -> None:
        """Leaves the workers running, for a later start on the same state folder to adopt."""
        self._cleanup.close()

    def _find_manager(self, config: PoolConfig) -> Endpoint:
        if isinstance(config.manager.backend, Endpoint):
            if config.state_dir and (pid := holder(config.state_dir / _MANAGER_FOLDER)):
                raise AutoscalerError(
                    f"the pool's own manager still runs, so another would double its workers; "
                    f"end it and them with `kill {pid}`, and start again",
                    Reason.STATE_IN_USE,
                )
            return config.manager.backend
        if config.state_dir:
            run_dir = config.state_dir / _MANAGER_FOLDER
        else:
            run_dir = Path(tempfile.mkdtemp(prefix=f"autoscaler-{re.sub(r'[^A-Za-z0-9]+', '_', config.name)[:20]}-"))
        self._run_dir = run_dir
        self._embedded = EmbeddedManager(
            config.manager.backend, self.application_id, run_dir, outlives_driver=self._keeps_workers
        )
        self._embedded.take_over(state_is_new=self.controller.registration.epoch == 1)
        return self._embedded.endpoint

    def _wait_for_start(self, config: PoolConfig) -> None:
        patience = _TIME_TO_CONNECT_TO_OUR_OWN if self._embedded else _TIME_TO_CONNECT
        try:
            self.loop.ask(self._has_registered, patience, self._give_up_connecting).result()
            self.loop.ask(self._has_started, _TIME_FOR_A_SNAPSHOT, self._give_up_connecting).result()
        except AutoscalerError as error:
            # We hold the folder, so it is no rival that is newer, but our own past.
            pid = config.state_dir and holder(config.state_dir / _MANAGER_FOLDER)
            if error.reason is Reason.STALE_EPOCH and pid:
                raise AutoscalerError(
                    f"the state in {config.state_dir} is older than its running manager, as a restored backup is; "
                    f"end that and its workers with `kill {pid}`, and start again",
                    error.reason,
                ) from None
            raise

    def _revive_manager(self) -> None:
        if self._embedded:
            self._embedded.ensure_running()

    def _let_go_of_manager(self) -> None:
        if not self._embedded:
            return
        workforce = self.controller.workforce
        taken_over = workforce.fault and workforce.fault.reason is Reason.STALE_EPOCH
        failed_to_start_afresh = not self.controller.started and not workforce.ledger.owners
        if taken_over or (self._keeps_workers and not failed_to_start_afresh):
            self._embedded.leave_running()
        else:
            self._embedded.end()

    def _has_registered(self, now: float) -> bool | None:
        return self._has_started(now) or self._courier.session is not None or None

    def _has_started(self, now: float) -> bool | None:
        if error := self.controller.workforce.fault or self.controller.store_failure:
            raise error
        return self.controller.started or None

    def _give_up_connecting(self, now: float) -> bool:
        if self.controller.unreachable:
            raise self.controller.unreachable
        raise AutoscalerError("the manager does not answer", Reason.UNAVAILABLE)

    def _longest_grace(self, now: float) -> float:
        return max((staff.spec.grace for staff in self.controller.workforce.ledger.all_staff()), default=0.0)

    def _can_finish(self, now: float) -> bool | None:
        """Once the containers are gone, or when the controller can do nothing about them."""
        workforce = self.controller.workforce
        return bool(not workforce.ledger.owners or workforce.fault or self.controller.store_failure) or None

    def _finish(self, *, kill: bool, timeout: float) -> None:
        session = self._courier.session
        self._courier.close()
        try:
            if session:
                self.manager.finish(session, kill=kill, timeout=timeout)
        except AutoscalerError as error:
            # Our own manager is about to be ended, and its containers with it.
            if error.reason is Reason.UNAVAILABLE and not self._embedded and self.controller.workforce.ledger.owners:
                message = f"{error}; its workers will end when the lease runs out"
                raise AutoscalerError(message, Reason.WORKERS_LEFT) from None


def _open_store(config: PoolConfig) -> Store:
    return open_store(config.state_dir, config.name) if config.state_dir else NoStore()


def _lease(config: PoolConfig) -> float:
    if config.state_dir:
        return config.manager.lease or DEFAULT_LEASE
    # Our own manager watches the driver's process instead, so a driver that is paused keeps its workers.
    return (config.manager.lease or _LEASE_WITHOUT_STATE) if isinstance(config.manager.backend, Endpoint) else 0.0

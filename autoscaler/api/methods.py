"""The methods of `Pool` and `Client`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from datetime import datetime
from typing import Literal, TypeVar

from autoscaler.api import arguments
from autoscaler.api.transport.base import Feed, Goal, Transport
from autoscaler.config.directive import Directive
from autoscaler.core.commands import Command, Receipt, Remove, Rerun
from autoscaler.model.events import Event
from autoscaler.model.status import Explanation, OutputLine, PoolStatus

Item = TypeVar("Item")


class Controls(ABC):
    """Any thread may call any method. A call that is repeated with the same `request_id` changes nothing."""

    @abstractmethod
    def _transport(self) -> Transport: ...

    @abstractmethod
    def stop(self) -> None:
        """Ends every worker, and the pool. Returns once they are gone."""

    def scale(
        self,
        profile: str,
        workers: int,
        *,
        ttl: float | str | None = None,
        timestamp: int | None = None,
        request_id: str | None = None,
    ) -> Receipt:
        """Sets how many workers a profile has. With `ttl`, that returns to zero unless it is renewed."""
        return self.apply(Directive(profile, workers, timestamp=timestamp, ttl=ttl), request_id=request_id)[0]

    def apply(self, *directives: Directive | str, request_id: str | None = None) -> Sequence[Receipt]:
        """Applies all the directives or none."""
        return self._execute(arguments.apply(directives), request_id)

    def update(self, profiles: arguments.Profiles, *, request_id: str | None = None) -> Sequence[Receipt]:
        """Starts rolling out profiles, or those of a pool file. Set points stay, and other profiles are left alone."""
        return self._execute(arguments.update(profiles), request_id)

    def rerun(self, profile: str, *, request_id: str | None = None) -> Receipt:
        """Runs a profile's done and failed workers again, and resumes its rollout if that is paused."""
        return self._execute(Rerun(arguments.name(profile)), request_id)[0]

    def remove(self, profile: str, *, request_id: str | None = None) -> Receipt:
        """Stops a profile's workers, and deletes it."""
        return self._execute(Remove(arguments.name(profile)), request_id)[0]

    def report_worker(
        self, worker: str, *, healthy: bool | None = None, busy: bool | None = None, attempt: int | None = None
    ) -> bool:
        """Tells the pool how a worker is, and returns whether its container has been chosen to go, or has ended.

        With `attempt`, a late report about an earlier container is ignored.
        """
        return _result(self._transport().report(arguments.heartbeat(worker, healthy, busy, attempt), 0))

    def wait_dismissed(self, worker: str, timeout: float | str | None = None, *, attempt: int | None = None) -> bool:
        """True once a worker's container has been chosen to go, or has ended; False at the timeout.

        From the first call on, a scale-down does not signal that container: it has `drain_timeout` to exit by itself.
        """
        return _result(
            self._transport().report(arguments.listening_heartbeat(worker, attempt), arguments.timeout(timeout))
        )

    def report_demand(self, profile: str, backlog: int, *, busy: arguments.Busy | None = None) -> Receipt:
        """Sizes a profile by the tasks that wait. Repeat it: the profile shrinks only on a report.

        `busy` names all the busy workers, or maps them to the tasks they hold. Without it, their own reports count.
        """
        return self._execute(arguments.demand(profile, backlog, busy), None)[0]

    def report_progress(self, profile: str, remaining: int, deadline: float | datetime) -> Receipt:
        """Sizes a profile to end its remaining tasks by a time, at the rate that these reports show."""
        return self._execute(arguments.progress(profile, remaining, deadline), None)[0]

    def wait_ready(self, profile: str | None = None, timeout: float | str | None = None) -> None:
        """Waits until a profile, or every one, has exactly the workers asked for, each ready or done.

        A rollout must have ended too; one that pauses or is rolled back raises `WorkerFailed`.
        """
        _result(self._transport().wait(Goal.READY, arguments.optional_name(profile), arguments.timeout(timeout)))

    def wait_done(
        self, profile: str | None = None, timeout: float | str | None = None, *, fail_fast: bool = True
    ) -> None:
        """Waits until every worker is done. A failed one raises at once, or without `fail_fast`, at the end."""
        goal = Goal.DONE if fail_fast else Goal.ENDED
        _result(self._transport().wait(goal, arguments.optional_name(profile), arguments.timeout(timeout)))

    def status(self, *, workers: bool = True) -> PoolStatus:
        """Without `workers`, it has the counts alone, and is quick for a pool of any size."""
        return _result(self._transport().status(workers=workers))

    def explain(self, worker: str) -> Explanation:
        """A worker's story, and what it waits for."""
        return _result(self._transport().explain(arguments.name(worker)))

    def events(self, after: int = 0, *, follow: bool = False) -> Iterator[Event]:
        """The events after a sequence number, and with `follow`, those to come until the pool stops."""
        return _items(self._transport().events(arguments.cursor(after), follow=follow))

    def logs(self, worker: str, *, follow: bool = False) -> Iterator[OutputLine]:
        """The output of a worker's latest attempt, and with `follow`, the rest until that attempt ends."""
        return _items(self._transport().logs(arguments.name(worker), follow=follow))

    def preempt(self, worker: str) -> None:
        """Rehearses a preemption: the worker's container gets SIGTERM, its grace, then SIGKILL."""
        _result(self._transport().disrupt(arguments.name(worker), preempt=True))

    def abort(self, worker: str) -> None:
        """Rehearses the loss of a node: the worker's container gets SIGKILL."""
        _result(self._transport().disrupt(arguments.name(worker), preempt=False))

    def add_node(self, name: str, memory: int | str, *, labels: Mapping[str, str] | None = None) -> None:
        """For a manager that owns its nodes. Like the next two, it returns once the pool has seen the change."""
        _result(self._transport().change_node(arguments.new_node(name, memory, labels)))

    def edit_node(
        self,
        name: str,
        *,
        labels: Mapping[str, str] | None = None,
        remove_labels: Iterable[str] = (),
        state: Literal["active", "paused", "draining"] | None = None,
    ) -> None:
        """`labels` are added to those it has. A paused node takes no new workers; a draining one also loses its own."""
        _result(self._transport().change_node(arguments.node_change(name, labels, remove_labels, state)))

    def remove_node(self, name: str) -> None:
        """Whatever still runs on it is killed, so drain it first."""
        _result(self._transport().change_node(arguments.node_removal(name)))

    def audit(self) -> Sequence[str]:
        """What is wrong with the ledger, in itself or against the manager. Empty if all is well."""
        return _result(self._transport().audit())

    def _execute(self, command: Command, request_id: str | None) -> Sequence[Receipt]:
        return _result(self._transport().execute(command, arguments.request_id(request_id)))


def _result(future: Future[Item]) -> Item:
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C, nobody waits for it.


def _items(feed: Feed[Item]) -> Iterator[Item]:
    with closing(feed):
        while batch := _result(feed.next_batch()):
            yield from batch

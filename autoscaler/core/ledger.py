"""The record of every profile, worker and container. All counts derive from it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum

from autoscaler.core.errors import Reason, Refused, quoted, suggestion
from autoscaler.core.profile import Spec
from autoscaler.core.resources import ContainerState, worker_name


class WorkerState(IntEnum):
    """The states that count as staff come first, in the order in which a scale-down takes them."""

    FAILED = 0
    BACKING_OFF = 1
    STOPPED = 2
    """Has no container, and gets one at the next plan unless the pool is stopping."""
    DONE = 3
    PENDING = 4
    STOPPING = 5
    """Its container is being stopped, but the worker stays."""
    STARTING = 6
    UNHEALTHY = 7
    IDLE = 8
    RUNNING = 9
    BUSY = 10

    DRAINING = 11
    LEAVING = 12
    VACANT = 13


STAFF_STATES = tuple(state for state in WorkerState if state < WorkerState.DRAINING)
READY_STATES = (WorkerState.DONE, WorkerState.IDLE, WorkerState.RUNNING, WorkerState.BUSY)


class StopReason(StrEnum):
    SCALED_DOWN = "scaled_down"
    POOL_STOPPED = "pool_stopped"
    START_TIMEOUT = "start_timeout"
    ALLOCATION_TIMEOUT = "allocation_timeout"
    UNHEALTHY = "unhealthy"


@dataclass(slots=True, eq=False)
class Container:
    """One attempt of a worker, from its request until its end is confirmed."""

    id: int
    memory_mb: int
    requested_at: float
    state: ContainerState = ContainerState.REQUESTED
    node: str = ""
    native_id: str = ""
    waiting_for: str = ""
    launched_at: float | None = None
    running_at: float | None = None
    resumed_at: float | None = None
    """When a restarted controller found it not yet ready. Its `start_timeout` then runs from here."""
    became_ready: bool = False
    healthy: bool | None = None
    busy: bool | None = None
    drain_until: float | None = None
    stop_reason: StopReason | None = None
    attempt: int = 0
    version: int = 1
    placeholder: bool = False
    health_source: str = "running"
    """The profile's `health` at its launch, which an update does not change."""
    health_path: str = ""
    address: str = ""
    unhealthy_since: float | None = None


@dataclass(slots=True, eq=False)
class Worker:
    """A numbered place in a profile. A vacant one is kept, so that its attempt number never repeats."""

    staff: Staff = field(repr=False)
    index: int
    hired: bool = False
    attempt: int = 0
    container: Container | None = None
    last_container_id: int = 0
    enlarged_mb: int = 0
    done: bool = False
    failure: str = ""
    """Why it has failed for good. It outlasts a scale-down, so that a waiter still hears of it."""
    failures: int = 0
    failure_times: tuple[float, ...] = ()
    quick_exits: int = 0
    retry_at: float | None = None
    disfavored_node: str = ""
    last_exit: str = ""

    @property
    def name(self) -> str:
        return worker_name(self.staff.name, self.index)

    @property
    def state(self) -> WorkerState:
        container = self.container
        if container is None:
            if not self.hired:
                return WorkerState.VACANT
            if self.failure:
                return WorkerState.FAILED
            if self.done:
                return WorkerState.DONE
            return WorkerState.STOPPED if self.retry_at is None else WorkerState.BACKING_OFF
        if not self.hired:
            return WorkerState.LEAVING if container.stop_reason else WorkerState.DRAINING
        if container.stop_reason:
            return WorkerState.STOPPING
        if container.state is ContainerState.REQUESTED:
            return WorkerState.PENDING
        if not container.became_ready:
            return WorkerState.STARTING
        if container.healthy is False:
            return WorkerState.UNHEALTHY
        if container.busy is None:
            return WorkerState.RUNNING
        return WorkerState.BUSY if container.busy else WorkerState.IDLE

    def clear_history(self) -> None:
        self.done = False
        self.failure = self.disfavored_node = ""
        self.failures = self.quick_exits = 0
        self.failure_times = ()
        self.retry_at = None


@dataclass(slots=True, eq=False)
class Staff:
    """A profile, its set point and its workers. A removed one is kept to refuse late directives."""

    name: str
    spec: Spec
    set_point: int = 0
    timestamp: int = -1
    directive_digest: str = ""
    expires_at: float | None = None
    removed: bool = False
    revived: bool = False
    """Whether a directive defined it again after its removal. Like the removal, that outranks the pool file."""
    peak_mb: int = 0
    replacements: dict[str, int] = field(default_factory=dict)

    workers: list[Worker] = field(default_factory=list, repr=False)
    # One byte a worker: finding the lowest or highest index in a state is then a memchr.
    states: bytearray = field(default_factory=bytearray, repr=False)
    counts: list[int] = field(default_factory=lambda: [0] * len(WorkerState), repr=False)
    failed: dict[int, Worker] = field(default_factory=dict, repr=False)

    @property
    def headcount(self) -> int:
        return sum(self.counts[: len(STAFF_STATES)])

    @property
    def departing(self) -> int:
        return self.counts[WorkerState.DRAINING] + self.counts[WorkerState.LEAVING]

    @property
    def ready(self) -> int:
        return sum(self.counts[state] for state in READY_STATES)

    def lowest_first(self, state: WorkerState) -> Iterator[Worker]:
        index = -1
        while self.counts[state] and (index := self.states.find(state, index + 1)) >= 0:
            yield self.workers[index]

    def highest_first(self, state: WorkerState) -> Iterator[Worker]:
        index = len(self.states)
        while self.counts[state] and (index := self.states.rfind(state, 0, index)) >= 0:
            yield self.workers[index]

    def place(self, index: int) -> Worker:
        """The worker at an index, made vacant if it has never been used."""
        while len(self.workers) <= index:
            self.workers.append(Worker(self, len(self.workers)))
            self.states.append(WorkerState.VACANT)
            self.counts[WorkerState.VACANT] += 1
        return self.workers[index]

    def recount(self, worker: Worker) -> None:
        state = worker.state
        self.counts[self.states[worker.index]] -= 1
        self.counts[state] += 1
        self.states[worker.index] = state
        if worker.failure:
            self.failed[worker.index] = worker
        elif self.failed:
            self.failed.pop(worker.index, None)


class Ledger:
    def __init__(self) -> None:
        self.profiles: dict[str, Staff] = {}
        self.removed: dict[str, Staff] = {}
        self.owners: dict[int, Worker] = {}
        """The worker of each container that has not ended."""
        self.last_container_id = 0
        self.total_set_point = 0

    def add(self, staff: Staff) -> None:
        (self.removed if staff.removed else self.profiles)[staff.name] = staff
        self.total_set_point += staff.set_point

    def find(self, name: str) -> Staff | None:
        """Finds a removed profile too."""
        return self.profiles.get(name) or self.removed.get(name)

    def all_staff(self) -> list[Staff]:
        return [*self.profiles.values(), *self.removed.values()]

    def staff(self, name: str) -> Staff:
        if name not in self.profiles:
            raise unknown_profile(name, self)
        return self.profiles[name]

    def worker(self, name: str) -> Worker:
        profile, _, index = name.rpartition("-")
        staff = self.find(profile)
        if staff and index.isdecimal() and len(index) < 10 and int(index) < len(staff.workers):
            return staff.workers[int(index)]
        raise Refused(
            f"there is no worker {quoted(name)}; workers are named PROFILE-INDEX, as the status lists them",
            Reason.UNKNOWN_WORKER,
        )


def unknown_profile(name: str, ledger: Ledger) -> Refused:
    return Refused(f"there is no profile {quoted(name)}{suggestion(name, ledger.profiles)}", Reason.UNKNOWN_PROFILE)

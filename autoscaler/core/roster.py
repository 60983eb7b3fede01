"""Defines, scales, reruns and removes profiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from autoscaler.core.cluster import Cluster
from autoscaler.core.commands import Receipt
from autoscaler.core.directive import Directive
from autoscaler.core.errors import InvalidInput
from autoscaler.core.events import EventKind
from autoscaler.core.journal import Journal
from autoscaler.core.ledger import Ledger, Staff, WorkerState
from autoscaler.core.lifecycle import Lifecycle
from autoscaler.core.overlay import misspelling_warnings
from autoscaler.core.planner import plan
from autoscaler.core.profile import Definition, Spec
from autoscaler.core.receipts import ReceiptBook, Remembered, directive_key
from autoscaler.core.review import Standing, review
from autoscaler.core.timers import Timers

REMEMBERED_REMOVED_PROFILES = 1000


class Roster:
    def __init__(
        self, ledger: Ledger, cluster: Cluster, journal: Journal, lifecycle: Lifecycle, book: ReceiptBook
    ) -> None:
        self._ledger = ledger
        self._cluster = cluster
        self._journal = journal
        self._lifecycle = lifecycle
        self._book = book
        self.expiries: Timers[Staff] = Timers()

    def configure(self, definitions: Mapping[str, Definition]) -> None:
        """Takes the profiles that a pool starts with. A stored set point or removal outranks them."""
        revived = {staff.name for staff in self._ledger.profiles.values() if staff.revived}
        definitions = {name: definition for name, definition in definitions.items() if name not in revived}
        for name, definition in definitions.items():
            self._cluster.check_fits(definition.spec, f"profiles.{name}")
            staff = self._ledger.profiles.get(name)
            if staff and staff.set_point and staff.spec.indexed != definition.spec.indexed:
                raise InvalidInput(f"profiles.{name}.indexed: cannot change until the profile is scaled to 0")
        for name, definition in definitions.items():
            staff = self._ledger.find(name)
            if staff is None:
                self._set(self._define(name, definition.spec), definition.workers)
            elif staff.spec != definition.spec and not staff.removed:
                self._redefine(staff, definition.spec)

    def apply(self, directives: Sequence[Directive]) -> list[Receipt]:
        standings = review(directives, self._ledger, self._cluster, self._book, self._journal.now)
        return [
            self._adopt(directive, standing)
            if standing
            else Receipt(directive.profile, directive.set_point, directive.timestamp, repeated=True)
            for directive, standing in zip(directives, standings, strict=True)
        ]

    def _adopt(self, directive: Directive, standing: Standing) -> Receipt:
        assert standing.spec is not None
        staff = self._ledger.profiles.get(directive.profile) or self._define(directive.profile, standing.spec)
        staff.timestamp, staff.directive_digest = standing.timestamp, standing.digest
        self._book.remember(directive_key(staff.name, staff.timestamp), Remembered(standing.digest))
        notes = misspelling_warnings([*(key for key, _ in directive.add), *directive.remove])
        finished = staff.counts[WorkerState.DONE] + staff.counts[WorkerState.FAILED]
        if finished and staff.headcount == directive.set_point:
            notes.append(
                f"{finished} of the {staff.headcount} workers of {staff.name} are already done or failed, "
                "so nothing is started; rerun the profile to run them again"
            )
        expires_at = None if directive.ttl is None else self._journal.now + float(directive.ttl)
        self._set(staff, directive.set_point, expires_at)
        return Receipt(staff.name, staff.set_point, staff.timestamp, notes=tuple(notes))

    def rerun(self, name: str) -> Receipt:
        staff = self._ledger.staff(name)
        workers = [*staff.failed.values(), *staff.lowest_first(WorkerState.DONE)]
        for worker in workers:
            self._lifecycle.reset(worker)
        message = f"{name}: running {sum(worker.hired for worker in workers)} done or failed workers again"
        self._journal.announce(EventKind.RERUN, message, profile=name)
        return Receipt(name, staff.set_point, notes=() if workers else (f"no worker of {name} is done or failed",))

    def remove(self, name: str) -> Receipt:
        staff = self._ledger.staff(name)
        self._set(staff, 0)
        self.restaff(staff)
        for worker in list(staff.failed.values()):
            self._lifecycle.reset(worker)
        staff.removed = True
        self._ledger.removed[name] = self._ledger.profiles.pop(name)
        self._journal.announce(EventKind.REMOVED, f"{name}: removed", profile=name)
        self._forget_oldest_removed()
        return Receipt(name, 0)

    def expire(self, staff: Staff) -> None:
        self._set(staff, 0, why=", since its ttl ran out")

    def restaff(self, staff: Staff) -> None:
        delta = plan(staff)
        for index in delta.dismiss:
            self._lifecycle.dismiss(staff.workers[index])
        for index in delta.hire:
            self._lifecycle.hire(staff.place(index))

    def _define(self, name: str, spec: Spec) -> Staff:
        staff = self._ledger.removed.pop(name, None) or Staff(name, spec)
        staff.spec, staff.revived, staff.removed = spec, staff.removed, False
        staff.peak_mb, staff.replacements = 0, {}
        self._ledger.add(staff)
        self._journal.announce(EventKind.DEFINED, f"{name}: defined", profile=name)
        return staff

    def _redefine(self, staff: Staff, spec: Spec) -> None:
        staff.spec = spec
        for worker in staff.workers:
            self._lifecycle.index(worker)
        for worker in list(staff.failed.values()):
            self._lifecycle.reset(worker)
        if not staff.set_point:
            self.restaff(staff)  # So that no worker from before is taken for a shard.
        self._journal.effects.changed_staff[staff] = None
        message = f"{staff.name}: has new settings, which apply to containers started from now on"
        self._journal.announce(EventKind.DEFINED, message, profile=staff.name)

    def _set(self, staff: Staff, set_point: int, expires_at: float | None = None, why: str = "") -> None:
        if set_point != staff.set_point:
            message = f"{staff.name}: set point {staff.set_point} -> {set_point}{why}"
            self._journal.announce(EventKind.SCALED, message, profile=staff.name, set_point=set_point)
        self._ledger.total_set_point += set_point - staff.set_point
        staff.set_point, staff.expires_at = set_point, expires_at
        self.expiries.set(staff, expires_at)
        self._journal.effects.changed_staff[staff] = None
        self._lifecycle.unplanned[staff] = None
        if staff.spec.indexed and not set_point:
            # At once, since the next directive may split the work another way.
            self.restaff(staff)

    def _forget_oldest_removed(self) -> None:
        removed = self._ledger.removed
        if len(removed) > REMEMBERED_REMOVED_PROFILES and (
            staff := next((each for each in removed.values() if not each.departing), None)
        ):
            del removed[staff.name]
            effects = self._journal.effects
            effects.changed_staff.pop(staff, None)
            for worker in staff.workers:
                effects.changed_workers.pop(worker, None)
            effects.forgotten_profiles.append(staff.name)

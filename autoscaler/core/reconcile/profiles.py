"""Defines, scales, updates, reruns and removes profiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from autoscaler.config.directive import Directive, misspelling_warnings
from autoscaler.config.profile import Definition, Spec
from autoscaler.core.commands import Receipt, ReportDemand, ReportProgress
from autoscaler.core.planner import plan
from autoscaler.core.reconcile.admission import Standing, review
from autoscaler.core.reconcile.autoscaling import Policies
from autoscaler.core.reconcile.gang import WAITING, Gangs
from autoscaler.core.reconcile.lifecycle import Lifecycle
from autoscaler.core.reconcile.node_assignment import Placement
from autoscaler.core.reconcile.rollout import Rollouts
from autoscaler.core.state.cluster import Cluster
from autoscaler.core.state.effects import Journal
from autoscaler.core.state.idempotency import ReceiptBook, Remembered, directive_key
from autoscaler.core.state.ledger import Gang, Ledger, Rollout, Staff, Worker, WorkerState
from autoscaler.core.state.timers import Timers
from autoscaler.model.errors import InvalidInput, Reason, Refused
from autoscaler.model.events import EventKind
from autoscaler.model.limits import MAX_PROFILES, MAX_WORKERS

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
        self.rollouts = Rollouts(ledger, cluster, journal, lifecycle)
        self.placement = Placement(ledger, cluster, lifecycle)
        self.gangs = Gangs(ledger, journal, lifecycle)
        self.policies = Policies(ledger, journal, lifecycle, lambda staff, size, why: self._set(staff, size, why=why))

    def configure(self, definitions: Mapping[str, Definition]) -> None:
        """Takes the profiles that a pool starts with. What is stored outranks all but those that were edited."""
        edited = {
            name: definition
            for name, definition in definitions.items()
            if not (staff := self._ledger.find(name)) or (staff.file_spec != definition.spec and not staff.removed)
        }
        for name, definition in edited.items():
            self._check_definition(name, definition)
        for name, definition in edited.items():
            self._take_definition(name, definition)
            self._ledger.profiles[name].file_spec = definition.spec

    def update(self, definitions: Mapping[str, Definition]) -> list[Receipt]:
        new = [definition for name, definition in definitions.items() if name not in self._ledger.profiles]
        workers = self._ledger.total_set_point + sum(definition.workers for definition in new)
        if len(self._ledger.profiles) + len(new) > MAX_PROFILES or (new and workers > MAX_WORKERS):
            message = f"takes the pool over its limit of {MAX_PROFILES:,} profiles or {MAX_WORKERS:,} workers"
            raise Refused(f"the update {message}", Reason.LIMIT_EXCEEDED)
        try:
            for name, definition in definitions.items():
                self._check_definition(name, definition)
        except InvalidInput as error:
            raise Refused(str(error), error.reason) from None
        return [self._take_definition(name, definition) for name, definition in definitions.items()]

    def _check_definition(self, name: str, definition: Definition) -> None:
        spec, staff, path = definition.spec, self._ledger.profiles.get(name), f"profiles.{name}"
        self._cluster.check_fits(spec, path)
        self._cluster.check_supports(spec, path)
        if staff is None:
            self._cluster.check_gang_fits(spec, definition.workers, path)
            return
        for key in ("indexed", "per_node"):
            if (staff.set_point or staff.enabled) and getattr(staff.spec, key) != getattr(spec, key):
                raise InvalidInput(f"{path}.{key}: cannot change until the profile is scaled to 0")
        if staff.gang in WAITING:
            self._cluster.check_gang_fits(spec, staff.set_point, path)

    def _take_definition(self, name: str, definition: Definition) -> Receipt:
        staff = self._ledger.profiles.get(name)
        if staff is None:
            staff = self._define(name, definition.spec)
            self._set(staff, definition.workers)
            return Receipt(name, definition.workers, notes=("is a new profile",))
        if not staff.set_point:
            self.restaff(staff)  # So that no worker from before is taken for a shard.
        before = (staff.spec, staff.rollout)
        outcome = self.rollouts.update(staff, definition.spec)
        self._lifecycle.staff_changed(staff)
        if staff.spec != before[0]:
            self._lifecycle.reindex(staff)
            self._retry(staff, list(staff.failed.values()))
            self.settings_changed(staff, before[0])
        if (staff.spec, staff.rollout) != before:
            self._journal.announce(EventKind.DEFINED, f"{name}: {outcome}", profile=name)
        return Receipt(name, staff.set_point, repeated=(staff.spec, staff.rollout) == before, notes=(outcome,))

    def settings_changed(self, staff: Staff, earlier: Spec) -> None:
        spec = staff.spec
        self.placement.profile_changed(staff)
        if spec.tasks_per_worker or spec.has_fixed_count:
            staff.paced = False
        self._store_who_is_busy(staff, earlier)
        if spec.min_workers > max(earlier.min_workers, staff.set_point) and staff.expires_at is None:
            self._set(staff, self._minimum(staff), why=", for min_workers")

    def _store_who_is_busy(self, staff: Staff, earlier: Spec) -> None:
        """That is not stored under the demand policy, so the store must catch up when it ends."""
        if earlier.tasks_per_worker and not staff.spec.tasks_per_worker:
            for worker in staff.workers:
                self._lifecycle.changed(worker)

    def _minimum(self, staff: Staff) -> int:
        return min(staff.spec.min_workers, MAX_WORKERS - self._ledger.total_set_point + staff.set_point)

    def report(self, report: ReportDemand | ReportProgress) -> Receipt:
        staff = self._ledger.staff(report.profile)
        self.restaff(staff)  # A directive may have come in the same step.
        if isinstance(report, ReportDemand):
            return self.policies.report_demand(staff, report)
        return self.policies.report_progress(staff, report)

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
        if staff.spec.per_node and directive.set_point > 1:
            notes.append(f"{staff.name} runs one worker on each matching node; the number only switches it on")
        elif finished and staff.headcount == directive.set_point and staff.gang != Gang.FAILED:
            notes.append(
                f"{finished} of the {staff.headcount} workers of {staff.name} are already done or failed, "
                "so nothing is started; rerun the profile to run them again"
            )
        expires_at = None if directive.ttl is None else self._journal.now + float(directive.ttl)
        self._set(staff, directive.set_point, expires_at)
        self.policies.overruled(staff)
        if staff.has_policy and expires_at is None:
            notes.append(f"{staff.name} sizes itself, and goes on from here at its next report; a ttl pins the size")
        self._forget_rollback(staff)
        return Receipt(staff.name, directive.set_point, staff.timestamp, notes=tuple(notes))

    def rerun(self, name: str) -> Receipt:
        staff = self._ledger.staff(name)
        workers = [*staff.failed.values(), *staff.lowest_first(WorkerState.DONE)]
        self._retry(staff, workers)
        self._forget_rollback(staff)
        resumed = self.rollouts.resume(staff)
        message = f"{name}: running {sum(worker.hired for worker in workers)} done or failed workers again"
        self._journal.announce(EventKind.RERUN, message + ("; the rollout goes on" if resumed else ""), profile=name)
        notes = () if workers or resumed else (f"no worker of {name} is done or failed",)
        return Receipt(name, staff.set_point, notes=notes)

    def _retry(self, staff: Staff, workers: Sequence[Worker]) -> None:
        for worker in workers:
            self._lifecycle.reset(worker)
        if staff.gang == Gang.FAILED:
            self.gangs.request(staff)

    def _forget_rollback(self, staff: Staff) -> None:
        """Waiters hear of a rollback until the caller moves on."""
        if staff.rollout == Rollout.ROLLED_BACK:
            staff.rollout, staff.rollout_failure = Rollout.NONE, ""
            self._lifecycle.staff_changed(staff)

    def remove(self, name: str) -> Receipt:
        staff = self._ledger.staff(name)
        self._set(staff, 0)
        self.restaff(staff)
        for worker in list(staff.failed.values()):
            self._lifecycle.reset(worker)
        staff.removed, staff.paced = True, False
        self.policies.follow(staff)
        staff.rollout, staff.rollout_failure, staff.stable_spec = Rollout.NONE, "", None
        staff.stable_version = staff.version
        self._ledger.removed[name] = self._ledger.profiles.pop(name)
        self._journal.announce(EventKind.REMOVED, f"{name}: removed", profile=name)
        self._forget_oldest_removed()
        return Receipt(name, 0)

    def expire(self, staff: Staff) -> None:
        """A policy that still gets reports takes over. Otherwise whoever wanted the workers is taken to be gone."""
        size = staff.set_point if self.policies.is_informed(staff) else min(staff.set_point, self._minimum(staff))
        self._set(staff, size, why=", since its ttl ran out")

    def restaff(self, staff: Staff) -> None:
        if staff.enabled:
            return  # Its nodes decide.
        if staff.headcount == staff.set_point:
            return
        delta = plan(staff)
        for index in delta.dismiss:
            self._lifecycle.dismiss(staff.workers[index])
        for index in delta.hire:
            self._lifecycle.hire(staff.place(index))

    def _define(self, name: str, spec: Spec) -> Staff:
        staff = self._ledger.removed.pop(name, None) or Staff(name, spec)
        earlier, staff.spec, staff.removed = staff.spec, spec, False
        staff.peak_mb, staff.replacements, staff.learnt_memory = 0, {}, {}
        self._ledger.add(staff)
        self._lifecycle.reindex(staff)
        self._store_who_is_busy(staff, earlier)
        self._journal.announce(EventKind.DEFINED, f"{name}: defined", profile=name)
        return staff

    def _set(self, staff: Staff, set_point: int, expires_at: float | None = None, why: str = "") -> None:
        was_enabled, staff.enabled = staff.enabled, staff.spec.per_node and set_point > 0
        if staff.enabled:
            set_point = staff.headcount
        if staff.enabled != was_enabled:
            message = f"{staff.name}: {'one worker on each matching node' if staff.enabled else 'off'}{why}"
            self._journal.announce(EventKind.SCALED, message, profile=staff.name, set_point=int(staff.enabled))
            self.placement.profile_changed(staff)
        elif set_point != staff.set_point:
            message = f"{staff.name}: set point {staff.set_point} -> {set_point}{why}"
            self._journal.announce(EventKind.SCALED, message, profile=staff.name, set_point=set_point)
        if not set_point:
            self.gangs.cancel(staff)
        elif not staff.set_point or staff.gang == Gang.FAILED:
            self.gangs.request(staff)
        self._ledger.total_set_point += set_point - staff.set_point
        staff.set_point, staff.expires_at = set_point, expires_at
        self.expiries.set(staff, expires_at)
        self._lifecycle.staff_changed(staff)
        if not set_point and staff.spec.has_fixed_count:
            # At once, since the next directive must begin anew: with other shards, or a new gang.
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

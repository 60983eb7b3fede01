"""Hands the loop's stored effects to those who carry them out."""

from __future__ import annotations

from dataclasses import dataclass

from autoscaler.controller.health.probes import Prober
from autoscaler.controller.health.worker_endpoint import WorkerReports
from autoscaler.controller.resource_manager.threads import Courier
from autoscaler.core.state.effects import Effects


@dataclass(frozen=True)
class Dispatch:
    courier: Courier
    prober: Prober
    reports: WorkerReports

    def submit(self, effects: Effects) -> None:
        self.courier.submit(self.reports.equip(effects))
        self.prober.follow(effects.probes)

    def request_snapshot(self) -> None:
        self.courier.request_snapshot()

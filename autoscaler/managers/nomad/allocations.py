"""Reads Nomad's account of an allocation."""

from __future__ import annotations

from dataclasses import dataclass

from autoscaler.managers.nomad.api import Json
from autoscaler.managers.nomad.names import CHECK_TASK, PORT, TASK

ENDED = ("complete", "failed", "lost")


@dataclass(frozen=True, slots=True)
class Allocation:
    fields: Json
    """Whole, or as a listing with resources gives them."""

    @property
    def id(self) -> str:
        return str(self.fields["ID"])

    @property
    def job_id(self) -> str:
        return str(self.fields["JobID"])

    @property
    def node(self) -> str:
        return str(self.fields["NodeID"])

    @property
    def memory_mb(self) -> int:
        return int(self.fields["AllocatedResources"]["Tasks"][TASK]["Memory"]["MemoryMB"])

    @property
    def port(self) -> int:
        return int(self._port.get("Value", 0))

    @property
    def address(self) -> str:
        host = self._port.get("HostIP", "")
        return f"{f'[{host}]' if ':' in host else host}:{self.port}" if self.port else ""

    @property
    def is_wanted(self) -> bool:
        return bool(self.fields["DesiredStatus"] == "run")

    @property
    def has_ended(self) -> bool:
        return self.fields["ClientStatus"] in ENDED

    @property
    def has_started(self) -> bool:
        return any(event["Type"] == "Started" for event in self.events()) or self._state(TASK).get("State") == "running"

    @property
    def passed_check(self) -> bool:
        state = self._state(CHECK_TASK)
        return state.get("State") == "dead" and not state.get("Failed")

    def events(self, task: str = TASK) -> list[Json]:
        return self._state(task).get("Events") or []

    def _state(self, task: str) -> Json:
        return (self.fields.get("TaskStates") or {}).get(task) or {}

    @property
    def _port(self) -> Json:
        ports: list[Json] = self.fields["AllocatedResources"]["Shared"].get("Ports") or []
        return next((each for each in ports if each["Label"] == PORT), {})

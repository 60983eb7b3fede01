"""Collects the effects of a step: what to store, then what to send and to announce."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from autoscaler.core.state.idempotency import CachedResult
from autoscaler.core.state.ledger import ProfileState, Worker
from autoscaler.model.events import Event, EventKind
from autoscaler.model.protocol import ContainerRequest


@dataclass(frozen=True, slots=True)
class Probe:
    """To be repeated, with each change of its result given back as a `Report` for the attempt."""

    worker: str
    attempt: int
    address: str
    http_path: str
    """Empty for a TCP probe."""
    interval: float


@dataclass(slots=True)
class Effects:
    """Nothing here may be sent or announced until the changes are stored. Dicts serve as ordered sets."""

    changed_profiles: dict[ProfileState, None] = field(default_factory=dict)
    changed_workers: dict[Worker, None] = field(default_factory=dict)
    forgotten_profiles: list[str] = field(default_factory=list)
    changed_receipts: dict[str, CachedResult | None] = field(default_factory=dict)
    last_container_id: int = 0

    requests: list[ContainerRequest] = field(default_factory=list)
    releases: list[int] = field(default_factory=list)
    forgets: list[int] = field(default_factory=list)
    avoided_nodes: frozenset[str] = frozenset()

    probes: dict[int, Probe | None] = field(default_factory=dict)
    """By container id: probes to start, and with None, to end. A restarted core names them all again."""

    events: list[Event] = field(default_factory=list)
    next_deadline: float | None = None


class EffectsBuilder:
    def __init__(self, last_sequence: int = 0) -> None:
        self.pending = Effects()
        self.now = 0.0
        self._sequence = last_sequence

    def take(self) -> Effects:
        effects, self.pending = self.pending, Effects()
        return effects

    def emit_event(self, kind: EventKind, message: str, *fields: Any, **details: Any) -> None:
        self._sequence += 1
        self.pending.events.append(Event(self._sequence, self.now, str(kind), message, *fields, **details))

"""Why a container is not running yet, in Nomad's words."""

from __future__ import annotations

from collections.abc import Sequence

from autoscaler._util.text import LONGEST_MESSAGE
from autoscaler.managers.nomad.allocations import Allocation
from autoscaler.managers.nomad.api import Json
from autoscaler.managers.nomad.names import CHECK_TASK, TASK


def why_unplaced(evaluation: Json, needs: Sequence[str]) -> str:
    """`needs` are the job's task driver and devices."""
    metrics = (evaluation.get("FailedTGAllocs") or {}).get(TASK) or {}
    causes = [
        *(f"{what} exhausted on {_nodes(count)}" for what, count in (metrics.get("DimensionExhausted") or {}).items()),
        *(f"quota limit reached: {what}" for what in metrics.get("QuotaExhausted") or ()),
        *(
            f"{_short(what)} rules out {_nodes(count)}"
            for what, count in (metrics.get("ConstraintFiltered") or {}).items()
        ),
    ]
    if metrics and not metrics.get("NodesEvaluated"):
        causes.append("no node is eligible in its datacenters and node pool")
    # Where preemption is on, Nomad tries twice, and keeps only the second try's word for these.
    if {"computed class ineligible", "missing drivers", "missing devices"} & set(
        metrics.get("ConstraintFiltered") or ()
    ):
        causes.append(f"look for missing drivers or missing devices, since it needs {', '.join(needs)}")
    return f"Nomad cannot place it: {'; '.join(causes) or 'no node has room'}"[:LONGEST_MESSAGE]


def why_not_started(allocation: Allocation) -> str:
    """Such as an image that is being pulled."""
    last = max([*allocation.events(CHECK_TASK), *allocation.events()], key=lambda event: event["Time"], default=None)
    return str(last["DisplayMessage"])[:LONGEST_MESSAGE] if last and last["Type"] == "Driver" else ""


def _short(constraint: str) -> str:
    return "its choice of nodes" if constraint.startswith("${node.unique.id}") else f'"{constraint}"'


def _nodes(count: int) -> str:
    return f"{count} node{'' if count == 1 else 's'}"

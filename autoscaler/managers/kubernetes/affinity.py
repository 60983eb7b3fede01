"""Says a `Target` in the scheduler's terms, on top of the template's own."""

from __future__ import annotations

from autoscaler.managers.cluster.nodes import Target
from autoscaler.managers.kubernetes.api import Json

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def node_affinity(given: Json, target: Target) -> Json:
    """A node must fit any one term, and every part of that. A part can name only one node."""
    affinity = dict(given)
    if target.only is None:
        choices = [[_node("NotIn", name) for name in sorted(target.avoided)]]
    else:
        choices = [[_node("In", name)] for name in sorted(target.only)]
    if choices != [[]]:
        terms = given.get(_REQUIRED, {}).get("nodeSelectorTerms") or [{}]
        affinity[_REQUIRED] = {
            "nodeSelectorTerms": [
                {**term, "matchFields": [*term.get("matchFields", ()), *choice]} for term in terms for choice in choices
            ]
        }
    if target.disfavored:
        elsewhere = {"weight": 100, "preference": {"matchFields": [_node("NotIn", target.disfavored)]}}
        affinity[_PREFERRED] = [*given.get(_PREFERRED, ()), elsewhere]
    return affinity


def _node(operator: str, name: str) -> Json:
    return {"key": "metadata.name", "operator": operator, "values": [name]}

"""Checks a pool's ledger against the core's invariants and against the manager's inventory."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping

from autoscaler.core import invariants
from autoscaler.core.workforce import Workforce
from autoscaler.model.protocol import Capability, ContainerState, Inventory

Findings = Mapping[str, str]
"""Messages keyed by their subject, such as a container, so that two readings can be compared."""

_RECHECK_DELAYS = (0.05, 0.15, 0.3, 0.5, 1.0, 1.0)
_MAX_FINDINGS = 1000


def persistent_findings(read: Callable[[], Findings]) -> list[str]:
    """Returns the findings that persist over several readings.

    One reading is not enough, since a message in flight makes the ledger and the manager differ for a moment.
    """
    findings = read()
    for delay in _RECHECK_DELAYS:
        if not findings:
            break
        time.sleep(delay)
        findings = {subject: message for subject, message in read().items() if subject in findings}
    messages = list(findings.values())
    left_out = len(messages) - _MAX_FINDINGS
    return [*messages[:_MAX_FINDINGS], f"and {left_out:,} more"] if left_out > 0 else messages


def compare(workforce: Workforce, inventory: Inventory) -> Findings:
    """Returns the broken invariants, and the differences between the ledger and the manager's inventory."""
    if not workforce.synced:
        return {"ledger": "the ledger is not in step with the manager; see the pool's problem"}
    findings = dict(_compare_containers(workforce, inventory))
    if Capability.OWN_NODES in workforce.cluster.manager.capabilities:
        findings.update(_compare_nodes(workforce, inventory))
    try:
        invariants.check(workforce)
    except invariants.InvariantBroken as broken:
        findings["ledger"] = f"the ledger breaks an invariant: {broken}"
    return findings


def _compare_containers(workforce: Workforce, inventory: Inventory) -> Iterator[tuple[str, str]]:
    reports = {report.id: report for report in inventory.containers}
    for container_id, worker in workforce.ledger.owners.items():
        report, subject = reports.pop(container_id, None), f"container {container_id}"
        container = next((each for each in worker.containers if each.id == container_id), None)
        # The invariant check reports a worker without its container. A newer id has not reached the manager yet.
        if container is None or container_id > inventory.last_container_id:
            continue
        if report is None:
            yield subject, f"{subject} of {worker.name} is in the ledger, but the manager does not have it"
        elif report.state != container.state or (
            report.state > ContainerState.REQUESTED and report.node != container.node
        ):
            ours, theirs = _describe(container.state, container.node), _describe(report.state, report.node)
            yield subject, f"{subject} of {worker.name} is {ours} in the ledger, but {theirs} at the manager"
        elif report.state is ContainerState.RUNNING and report.memory_mb not in (0, container.memory_mb):
            sizes = f"{container.memory_mb} MiB in the ledger, but {report.memory_mb} MiB at the manager"
            yield subject, f"{subject} of {worker.name} has {sizes}"
    for report in reports.values():
        if report.state is not ContainerState.ENDED:
            subject, theirs = f"container {report.id}", _describe(report.state, report.node)
            yield subject, f"{subject} is a stray: it is {theirs} at the manager, but not in the ledger"


def _describe(state: ContainerState, node: str) -> str:
    return state.name.lower() + (f" on {node}" if node else "")


def _compare_nodes(workforce: Workforce, inventory: Inventory) -> Iterator[tuple[str, str]]:
    for node in inventory.nodes:
        if node.total_mb != node.used_mb + node.free_mb or node.free_mb < 0:
            account = f"{node.used_mb} MiB used and {node.free_mb} MiB free"
            yield f"memory of {node.id}", f"node {node.id} has {node.total_mb} MiB in all, but {account}"
    for name in sorted({node.id for node in inventory.nodes} ^ workforce.cluster.nodes.keys()):
        known_to = "the pool" if name in workforce.cluster.nodes else "the manager"
        yield f"node {name}", f"node {name} is known only to {known_to}"

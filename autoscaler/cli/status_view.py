"""How a pool's status reads."""

from __future__ import annotations

from collections.abc import Mapping

from autoscaler.cli.text import event_line, inert, table
from autoscaler.core.status import Explanation, PoolStatus, ProfileStatus
from autoscaler.core.units import format_size


def counts(by_name: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in by_name.items()) or "-"


def profile_lines(status: PoolStatus) -> list[str]:
    rows = [_profile_row(profile) for profile in status.profiles.values()]
    lines = table(("PROFILE", "READY", "WORKERS", "MEMORY", "CAP", "PEAK", "REPLACED"), rows)
    lines += [inert(f"waiting: {each.waiting_for}") for each in status.profiles.values() if each.waiting_for]
    if status.avoided_nodes:
        lines.append(inert(f"avoided nodes: {', '.join(status.avoided_nodes)}"))
    if status.problem:
        lines.append(inert(f"problem: {status.problem}"))
    return lines


def _profile_row(profile: ProfileStatus) -> tuple[str, ...]:
    return (
        profile.name,
        f"{profile.ready}/{profile.set_point}",
        counts(profile.states),
        format_size(profile.memory_mb),
        format_size(profile.cap_mb),
        format_size(profile.peak_mb) if profile.peak_mb else "-",
        counts(profile.replacements),
    )


def status_lines(status: PoolStatus) -> list[str]:
    limits = f", with memory limits by {status.memory_enforcement}" if status.memory_enforcement else ""
    lines = [inert(f"Pool {status.name} is {status.state} on the {status.manager} manager{limits}."), ""]
    lines += profile_lines(status)
    rows = [
        (
            worker.name,
            worker.state.replace("_", " "),
            worker.attempt,
            format_size(worker.memory_mb),
            worker.node or "-",
            worker.native_id or "-",
            worker.last_exit,
        )
        for profile in status.profiles.values()
        for worker in profile.workers
    ]
    if rows:
        lines += ["", *table(("WORKER", "STATE", "ATTEMPT", "MEMORY", "NODE", "ID", "LAST EXIT"), rows)]
    return lines


def explanation_lines(explanation: Explanation) -> list[str]:
    worker = explanation.worker
    if worker.state == "vacant":
        standing = "is not in the pool now"
    else:
        node = f" on {worker.node}" if worker.node else ""
        failures = (
            f", after {worker.failures} failures" if worker.failures > 1 else ", after a failure" * worker.failures
        )
        size = format_size(worker.memory_mb)
        standing = f"is {worker.state.replace('_', ' ')}{node}: attempt {worker.attempt}, with {size}{failures}"
    lines = [f"{worker.name} {standing}."]
    if worker.waiting_for:
        lines.append(f"It waits for {worker.waiting_for}.")
    if worker.last_exit and not explanation.events:
        lines.append(f"Its last container {worker.last_exit}.")
    story = [event_line(event) for event in explanation.events]
    return [*map(inert, lines), *(["", *story] if story else [])]

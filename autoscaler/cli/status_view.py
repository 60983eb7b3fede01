"""How a pool's status reads."""

from __future__ import annotations

from collections.abc import Mapping

from autoscaler.cli.text import inert, table
from autoscaler.core.status import PoolStatus, ProfileStatus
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

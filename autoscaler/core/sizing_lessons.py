"""What a profile learns of its memory from the ends of its containers."""

from __future__ import annotations

from autoscaler.core.ledger import Staff


def starting_mb(staff: Staff, cap_mb: int) -> int:
    """The size of a new worker."""
    return staff.launch_spec.initial_mb(cap_mb)

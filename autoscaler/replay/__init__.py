"""Replays a recorded workload through the core, on a virtual clock."""

"""What a cgroup's limit leaves for workers. `make test-linux` fills a container with them."""

import sys

import pytest

from autoscaler.managers.local.memory.capacity import left_for_workers_mb
from tests.managers.local.harness import Manager


@pytest.mark.parametrize(
    ("limit_mb", "client_mb", "expected"), [(400, 30, 272), (8192, 30, 8064), (8192, 2000, 6112), (128, 30, 32)]
)
def test_memory_is_reserved_for_the_client_program_and_the_manager(
    limit_mb: int, client_mb: int, expected: int
) -> None:
    assert left_for_workers_mb(limit_mb, client_mb) == expected


@pytest.mark.parametrize("mode", ["cgroup"], indirect=True)
def test_under_a_real_limit_the_reserve_follows_the_program_and_yields_to_the_settings(manager: Manager) -> None:
    source = """
from autoscaler.managers.local.memory.capacity import machine_memory_mb
print(*(machine_memory_mb(configured_mb=configured_mb) for configured_mb in (0, 100, 350, 500)))
data = b"x" * (100 << 20)
print(machine_memory_mb())
"""
    small_program, large_program = manager.lines(manager.request((sys.executable, "-c", source), 400), 2)
    assert small_program == "272 272 350 400"
    assert 190 <= int(large_program) <= 220

"""Runs a task that needs more memory than its worker starts with, and prints the cgroup in which it succeeded."""

from pathlib import Path

from autoscaler import Executor


def task(size_mb):
    data = b"x" * (size_mb << 20)
    return len(data) >> 20, Path("/proc/self/cgroup").read_text().strip()


if __name__ == "__main__":
    with Executor(1, memory=128, max_memory=512, memory_growth="restart") as executor:
        print(*executor.submit(task, 150).result())

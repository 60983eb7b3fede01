"""Runs autoscaler's conformance suite on the toy backend, which must be installed."""

from pathlib import Path

import pytest

from autoscaler.conformance import Subject
from autoscaler.conformance.suite import *  # noqa: F403


class Toy(Subject):
    kind = "toy"

    def config(self, folder: Path) -> str:
        return '[manager]\nkind = "toy"\nnode_memory = "512MiB"\n'


@pytest.fixture(scope="module")
def subject() -> Subject:
    return Toy()

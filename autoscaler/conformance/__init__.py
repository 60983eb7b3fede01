"""The tests that every backend must pass, for pytest. They drive a real manager over gRPC.

To run them, a test module imports everything from `autoscaler.conformance.suite`, and defines a module-scoped fixture
called `subject` that returns a `Subject`.
"""

import pytest

# Without this, pytest shows the values in a failed assertion only for the modules that it collects itself.
pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("application", "fixtures")),
    *(f"{__name__}.test_{name}" for name in ("constraints", "own_nodes", "placeholders", "ports", "protocol")),
    *(f"{__name__}.test_{name}" for name in ("private_tmp", "stopping")),
)

from autoscaler.conformance.subject import Subject, Work  # noqa: E402

__all__ = ["Subject", "Work"]

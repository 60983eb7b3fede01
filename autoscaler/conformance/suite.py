"""Every conformance test and fixture, for `from autoscaler.conformance.suite import *`."""

from __future__ import annotations

import pkgutil
from importlib import import_module

from autoscaler import conformance
from autoscaler.conformance import fixtures


def _collect() -> dict[str, object]:
    found = {name: getattr(fixtures, name) for name in fixtures.__all__}
    for module in pkgutil.iter_modules(conformance.__path__):
        if module.name.startswith("test_"):
            for name, value in vars(import_module(f"{conformance.__name__}.{module.name}")).items():
                if name.startswith(("test_", "Test")):
                    assert name not in found, f"two conformance tests are called {name}"
                    found[name] = value
    return found


_CONTENTS = _collect()
globals().update(_CONTENTS)
__all__ = list(_CONTENTS)

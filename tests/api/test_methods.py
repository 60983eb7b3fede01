"""The blocking and asyncio classes offer the same methods, with the same documentation."""

import inspect

import pytest

from autoscaler import AsyncClient, AsyncPool, Client, Pool


def public_methods(cls):
    return {
        name: (inspect.signature(method).parameters, inspect.getdoc(method))
        for name, method in inspect.getmembers(cls, inspect.isroutine)
        if name == "__init__" or not name.startswith("_")
    }


@pytest.mark.parametrize(("blocking", "asynchronous"), [(Pool, AsyncPool), (Client, AsyncClient)])
def test_both_forms_have_the_same_parameters_and_docstrings(blocking, asynchronous):
    methods = public_methods(blocking)
    assert public_methods(asynchronous) == methods
    assert [name for name, (_, docstring) in methods.items() if not docstring] == []

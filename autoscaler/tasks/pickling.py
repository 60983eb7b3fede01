"""Pickles calls in the driver, and results in the worker.

A script's own functions travel by value, with the globals that they use. In a worker they all share its `__main__`, as
they do in the script, so that what an initializer sets up is there for the tasks.
"""

from __future__ import annotations

import marshal
import pickle
import sys
from collections.abc import Callable
from functools import cached_property, lru_cache, singledispatch
from types import CodeType, FunctionType
from typing import Any, NewType, cast

import cloudpickle

from autoscaler.model.errors import InvalidInput, Reason
from autoscaler.model.limits import MAX_PICKLE_BYTES

# Later versions write the same code differently as its reference counts change, and equal pickles are not sent again.
_MARSHAL_VERSION = 2
_CACHED_FUNCTION: Any = type(lru_cache(abs))
_DISPATCH_CODE = cast(FunctionType, singledispatch(abs)).__code__


class Pieces(list[bytes]):
    """A pickle in the pieces in which it was written, so that a large `bytes` in it is never copied."""

    size = 0

    def write(self, piece: Any) -> None:
        self.size += len(piece) if type(piece) is bytes else memoryview(piece).nbytes
        if self.size > MAX_PICKLE_BYTES:
            raise InvalidInput(
                f"a task's function, arguments or result is over the limit of {MAX_PICKLE_BYTES >> 30} GiB when "
                "pickled; pass the name of a file instead",
                Reason.LIMIT_EXCEEDED,
            )
        # A view may be of an array in Fortran order, whose bytes must stay in that order.
        self.append(piece if type(piece) is bytes else memoryview(piece).tobytes("A"))


def main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


class _MainGlobals:
    """Unpickles as the globals of the `__main__` module of the process that loads it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return main_globals, ()


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Pieces) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.script_classes: list[type] = []
        # cloudpickle looks here for the globals to give each function that it pickles by value.
        self.globals_ref[id(main_globals())] = _MainGlobals()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value, _MARSHAL_VERSION),)
        if isinstance(value, type) and (main_globals().get(value.__qualname__) is value):
            self.script_classes.append(cast(type, value))
        # cloudpickle would send these two by name, which a worker cannot look up in a script.
        elif isinstance(value, _CACHED_FUNCTION) and value.__module__ == "__main__":
            return _cache_function, (value.__wrapped__, value.cache_parameters())
        elif type(value) is NewType and value.__module__ == "__main__":
            return NewType, (value.__name__, value.__supertype__), {"__module__": "__main__"}
        elif type(value) is FunctionType and value.__code__ is _DISPATCH_CODE and value.__module__ == "__main__":
            # Its cache of weak references cannot be pickled. The implementations come last, since they may call it.
            registry = dict(cast(Any, value).registry)
            return singledispatch, (registry.pop(object),), registry, None, None, _register_implementations
        elif type(value) is cached_property:  # It holds a lock before Python 3.12.
            return cached_property, (value.func,), {"attrname": value.attrname}
        return super().reducer_override(value)


def _cache_function(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return lru_cache(**parameters)(function)


def _register_implementations(function: Any, registry: dict[type, Callable[..., Any]]) -> None:
    for kind, implementation in registry.items():
        function.register(kind, implementation)


class _ResultPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if (
            isinstance(value, type)
            and value.__module__ == "__main__"
            and main_globals().get(value.__qualname__) is value
        ):
            return NotImplemented  # By name, for the reason that `load_call` gives.
        return super().reducer_override(value)


def dump_call(value: object) -> Pieces:
    """Pickles a function or its arguments, for `load_call`."""
    pieces = Pieces()
    pickler = _CallPickler(pieces)
    # The list is complete by the time that it is written, since `value` comes first.
    pickler.dump((value, pickler.script_classes))
    return pieces


def load_call(data: bytes) -> Any:
    value, script_classes = pickle.loads(data)
    # With these in `__main__`, results name the driver's own classes. A class sent back by value would overwrite the
    # methods of the driver's with copies.
    for each in script_classes:
        main_globals()[each.__qualname__] = each
    return value


def dump_result(value: object) -> Pieces:
    """Pickles by reference where that is possible, and otherwise by value."""
    pieces = Pieces()
    try:
        pickle.Pickler(pieces, pickle.HIGHEST_PROTOCOL).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        pieces = Pieces()
        _ResultPickler(pieces, pickle.HIGHEST_PROTOCOL).dump(value)
    return pieces

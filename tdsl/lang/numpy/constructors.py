"""Letting `np.zeros`, `np.asarray` and their kin make tensors.

NumPy dispatches on array arguments, so these never reach the library, and the array that they make
cannot hold a tensor. A trace that fails for that reason is run once more with them redirected.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tdsl.lang.tracer import nested
from tdsl.lang.tracer.context import Trace, active, is_user_code
from tdsl.lang.tracer.library import FUNCTIONS
from tdsl.lang.tracer.tensor import Tensor

_CONSTRUCTORS = (
    *("array", "asarray", "asanyarray", "ascontiguousarray"),
    *("zeros", "ones", "empty", "full", "arange", "linspace", "eye", "identity"),
    *("zeros_like", "ones_like", "empty_like", "full_like", "copy"),
)
# NumPy does not look inside a list either, as in `np.mean([a, b])`.
_REDUCTIONS = ("sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "all", "any")
# Nor at the indices of `np.take(table, indices)`.
_LOOKUPS = ("take",)
_JOINERS = ("r_", "c_")
_lock = threading.RLock()


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _holds_tensor(value: Any) -> bool:
    return any(issubclass(type(leaf), Tensor) for leaf in nested.leaves(value))


class _Joiner:
    """`np.r_` or `np.c_`, which is NumPy's own unless one of the parts is a tensor."""

    def __init__(self, name: str, original: Any) -> None:
        self.name, self.original = name, original

    def __getitem__(self, key: Any) -> Any:
        if not _holds_tensor(key):
            return self.original[key]
        return FUNCTIONS[self.name](*(key if isinstance(key, tuple) else (key,)))


def _redirect(name: str, original: Any, trace: Trace, package: str) -> Callable[..., Any]:
    def constructor(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        # Other threads, and installed libraries that the function calls, still get NumPy's.
        is_foreign = "-packages" in caller.f_code.co_filename and package != _package(
            caller.f_globals.get("__name__")
        )
        applies = active.trace is trace and is_user_code(caller) and not is_foreign
        if applies and (name in _CONSTRUCTORS or _holds_tensor((args, kwargs))):
            return FUNCTIONS[name](*args, **kwargs)
        return original(*args, **kwargs)

    return constructor


@contextlib.contextmanager
def redirected(trace: Trace, function: Callable[..., Any]) -> Iterator[None]:
    package = _package(getattr(function, "__module__", None))
    with _lock:
        functions = _CONSTRUCTORS + _REDUCTIONS + _LOOKUPS
        originals = {name: getattr(np, name) for name in functions + _JOINERS}
        vars(np).update({n: _redirect(n, originals[n], trace, package) for n in functions})
        vars(np).update({name: _Joiner(name, originals[name]) for name in _JOINERS})
        try:
            yield
        finally:
            vars(np).update(originals)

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

from tdsl.lang import nested
from tdsl.lang.context import Trace, active, is_user_code
from tdsl.lang.library import FUNCTIONS
from tdsl.lang.tensor import Tensor

_CONSTRUCTORS = (
    *("array", "asarray", "asanyarray", "ascontiguousarray"),
    *("zeros", "ones", "empty", "full", "arange", "linspace", "eye", "identity"),
)
# NumPy does not look inside a list either, as in `np.mean([a, b])`.
_REDUCTIONS = ("sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "all", "any")
_lock = threading.RLock()


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _redirect(name: str, original: Any, trace: Trace, package: str) -> Callable[..., Any]:
    def constructor(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        # Other threads, and installed libraries that the function calls, still get NumPy's.
        is_foreign = "-packages" in caller.f_code.co_filename and package != _package(
            caller.f_globals.get("__name__")
        )
        applies = active.trace is trace and is_user_code(caller) and not is_foreign
        if applies and (name in _CONSTRUCTORS or Tensor in map(type, nested.leaves(args))):
            return FUNCTIONS[name](*args, **kwargs)
        return original(*args, **kwargs)

    return constructor


@contextlib.contextmanager
def redirected(trace: Trace, function: Callable[..., Any]) -> Iterator[None]:
    package = _package(getattr(function, "__module__", None))
    with _lock:
        originals = {name: getattr(np, name) for name in _CONSTRUCTORS + _REDUCTIONS}
        vars(np).update({n: _redirect(n, f, trace, package) for n, f in originals.items()})
        try:
            yield
        finally:
            vars(np).update(originals)

"""Which code is the user's, and so is followed, and what kind of thing a library's value is."""

from __future__ import annotations

import enum
import functools
import inspect
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from tdsl.ir.errors import Error, TraceError
from tdsl.lang.state.script import MISSING
from tdsl.lang.tracer.context import current, located

_ATOMS = (int, float, complex, str, bytes, range, slice, frozenset, np.dtype, np.generic, enum.Enum)
SINGLETONS = (type(None), bool, type(...), type(MISSING), type(NotImplemented), object)


@functools.cache
def _is_installed(package: str) -> bool:
    module = sys.modules.get(package)
    place = getattr(module, "__file__", None) or str(getattr(module, "__path__", ""))
    return package in sys.stdlib_module_names or "-packages" in place


def is_users_module(name: Any) -> bool:
    """Installed libraries are taken not to change, except the one that defines the op."""
    package = str(name).partition(".")[0]
    if package in ("tdsl", "numpy"):
        return False
    return package == current().outside.package or not _is_installed(package)


def is_users_class(kind: type) -> bool:
    is_mutable = kind.__flags__ & 0x300 == 0x200  # a heap type, and not an immutable one
    module = vars(kind).get("__module__")  # a class that `exec` made may claim one of Python's
    return is_mutable and (module in ("builtins", "types") or is_users_module(module))


def is_users_function(function: Any) -> bool:
    """A library's wrapper counts too, since the function inside is found through its cells."""
    module = function.__globals__.get("__name__")
    inner = vars(function).get("__wrapped__")
    if type(inner) is type(function) and str(module).partition(".")[0] != "tdsl":
        return is_users_function(inner)
    return is_users_module(module)


def is_namespace(kind: type) -> bool:
    """Whether instances are nothing but their attributes."""
    is_parsed = (kind.__module__, kind.__name__) == ("argparse", "Namespace")
    return kind is SimpleNamespace or is_parsed or is_users_class(kind)


def is_library_callable(value: Any) -> bool:
    """As opposed to a library's object that can be called, which has contents to guard."""
    kind = type(value)
    if not callable(value) or is_users_class(kind):
        return False
    has_state = bool(kind.__dictoffset__) and bool(kind.__flags__ & 0x200)
    return not has_state or inspect.isroutine(value) or hasattr(value, "__wrapped__")


def is_immutable(value: Any) -> bool:
    """A library's class that compares by value and can be hashed is taken to be."""
    kind = type(value)
    if isinstance(value, _ATOMS) or kind in SINGLETONS or isinstance(value, type):
        return kind is not np.void
    is_value = kind.__eq__ is not object.__eq__ and kind.__hash__ is not None
    is_value |= kind.__module__.partition(".")[0] == "tdsl"
    is_array = hasattr(kind, "__array__")
    return is_value and not is_array and not is_users_class(kind)


def is_deeply_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_deeply_immutable, value))
    return is_immutable(value) and not callable(value)


def refusal(message: str) -> Error:
    return located(TraceError(message))

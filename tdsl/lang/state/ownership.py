"""Which code is the user's, and so is followed, and which belongs to an installed library."""

from __future__ import annotations

import argparse
import functools
import sys
from types import SimpleNamespace
from typing import Any

from tdsl.ir.errors import Error, TraceError
from tdsl.lang.tracer.context import current, located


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
    return kind in (SimpleNamespace, argparse.Namespace) or is_users_class(kind)


def refusal(message: str) -> Error:
    return located(TraceError(message))

"""Names that outlive the package's layout.

A pickle names each class and function by its module. Public ones therefore go by their public
module. Release 0.1 wrote the modules that defined them, and its manual imported a few of those, so
these modules still import, and look each name up where it lives now.
"""

from __future__ import annotations

import functools
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

_LIBRARY = (
    *("convolution", "creation", "dispatch", "einsum", "elementwise", "indexing", "joining"),
    *("limits", "linalg", "matmul", "movement", "normalization", "notation", "numerics", "padding"),
    *("reductions", "scalar", "scans", "views", "writing"),
)
# Each released module gives the public names, and these others.
_RELEASED: dict[str, tuple[str, ...]] = {
    **{f"tdsl.lang.{name}": () for name in _LIBRARY},
    "tdsl.inspector.profiling": ("Profile", "Timing"),
    "tdsl.inspector.summary": ("KernelSummary", "StageSummary", "Summary"),
    "tdsl.ir.device": (),
    "tdsl.ir.errors": (),
    "tdsl.ir.graph": ("Graph", "Map", "Node", "Source"),
    "tdsl.ir.rewriting": ("rewrite_graph",),
    "tdsl.ir.sizes": ("Sizes",),
    "tdsl.ir.specs": ("BlockFloat",),
    "tdsl.lang.context": ("AxisError", "DomainError", "RangeError"),
    "tdsl.lang.library": ("library",),
    "tdsl.lang.primitives": ("ArrayLike", "as_tensor"),
    "tdsl.lang.tensor": ("UnsupportedAttribute",),
    "tdsl.onnx.backend": (),
    "tdsl.onnx.errors": (),
    "tdsl.onnx.model": (),
    "tdsl.onnx.network": ("Input", "Network", "Step"),
    "tdsl.pytorch.compiler": (),
    "tdsl.pytorch.segments": (),
    "tdsl.runtime.cache": ("CacheInfo", "Options"),
    "tdsl.runtime.device_tensor": (),
    "tdsl.runtime.host": (),
    "tdsl.runtime.op": ("_Method",),
    "tdsl.runtime.program": (),
    "tdsl.schedule.estimate": ("Estimate",),
    "tdsl.schedule.options": (),
    "tdsl.schedule.text": ("KernelInfo",),
    "tdsl.schedule.tiles": (),
}


def publish(module: str) -> None:
    """Make the classes and functions that a module exports pickle under that module's name."""
    namespace = vars(sys.modules[module])
    for name in namespace["__all__"]:
        value = namespace.get(name)
        is_ours = isinstance(value, type | FunctionType) and value.__module__.startswith("tdsl.")
        if is_ours and getattr(value, "__qualname__", None) == name:
            value.__module__ = module


def _look_up(released: str, name: str) -> Any:
    """The public object of this name, or else the one whose module's name is most like the old."""
    if released == "tdsl.lang.linalg":
        import_module("tdsl.linalg")
    words, found = set(released.split(".")), []
    for path, module in list(sys.modules.items()) if name[:2] != "__" else ():
        if path.partition(".")[0] == "tdsl" and name in (namespace := vars(module)):
            is_public = name in namespace.get("__all__", ())
            if is_public or name in _RELEASED[released]:
                likeness = len(words.intersection(path.split(".")))
                found.append((is_public, likeness, -len(path), path))
    if not found:
        raise AttributeError(f"module {released!r} has no attribute {name!r}")
    return vars(sys.modules[max(found)[-1]])[name]


class _Importer:
    """It comes after Python's own importers, so it is asked only for a module that is gone."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _RELEASED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).setdefault("__getattr__", functools.partial(_look_up, module.__name__))


def keep_released_modules() -> None:
    importer = _Importer()
    sys.meta_path.append(importer)
    for name in _RELEASED.keys() & sys.modules.keys():  # still there, but perhaps without a name
        importer.exec_module(sys.modules[name])

"""NumPy's dispatch protocols: from a NumPy function to the library's function of that name."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tdsl.ir.dtypes import BOOL
from tdsl.ir.errors import TraceError
from tdsl.lang.numpy import idioms  # noqa: F401 (importing idioms registers its functions)
from tdsl.lang.numpy.constants import holds_traced
from tdsl.lang.numpy.indexing import setitem
from tdsl.lang.numpy.promotion import require_castable
from tdsl.lang.numpy.scans import scan
from tdsl.lang.numpy.views import with_unit_axes
from tdsl.lang.tracer import nested
from tdsl.lang.tracer.context import active, current, located
from tdsl.lang.tracer.library import FUNCTIONS, library
from tdsl.lang.tracer.primitives import ArrayLike, as_tensor
from tdsl.lang.tracer.symbolic import Symbolic, concrete, is_number
from tdsl.lang.tracer.tensor import Tensor

_COMBINERS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_LOGICAL = {"logical_and": ("all", "min"), "logical_or": ("any", "max")}
_REDUCTIONS = _COMBINERS | {name: pair[0] for name, pair in _LOGICAL.items()}
_REDUCTIONS |= {"logaddexp": "logsumexp", "fmax": "nanmax", "fmin": "nanmin"}
_PREFIXES = {
    "numpy": "",
    "numpy.lib.stride_tricks": "",
    "numpy.linalg": "linalg.",
    "numpy.fft": "fft.",
}
# These read only shapes and dtypes, so NumPy's own code answers.
_INSPECTING = (np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj, np.common_type)
_ATTRIBUTES: dict[Any, Any] = {
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
}


# With symbolic sizes or numbers these make tensors, so that new values do not compile again.
_CONSTRUCTORS = (
    *("array", "asarray", "asanyarray", "zeros", "ones", "empty", "full", "arange", "linspace"),
    *("eye", "identity", "tri", "indices", "fromfunction", "fftfreq", "rfftfreq"),
)


def _unsupported(name: str) -> Exception:
    return located(
        TraceError(
            f"{name} is not supported inside an op. Call it outside the op, or have the op call "
            f"it:\n    y = tdsl.callback({name.split()[-1]}, tdsl.TensorSpec(shape, dtype), x)"
        )
    )


def call_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function in _ATTRIBUTES:
        return _ATTRIBUTES[function](*args, **kwargs)
    if function in _INSPECTING:
        return function(*map(_example, args), **kwargs)
    module, name = function.__module__, function.__name__
    found = FUNCTIONS.get(_PREFIXES[module] + name) if module in _PREFIXES else None
    if found is None:
        raise _unsupported(f"{module}.{name}")
    return found(*args, **kwargs)


def overrides(value: Any, protocol: str) -> bool:
    """Whether another array type gets its turn, as NEP 13 and 18 ask.

    Subclasses of ndarray and labelled arrays are read or refused here, as arguments are.
    """
    if not hasattr(type(value), protocol) or issubclass(
        type(value), Tensor | Symbolic | np.ndarray
    ):
        return False
    return value.__class__.__module__.partition(".")[0] not in ("pandas", "xarray", "pint", "tdsl")


def traced_version(function: Any) -> Callable[..., Any]:
    """NumPy hands a call over only for some operands: not those in a list, nor a shape."""
    name = getattr(function, "__name__", "")
    module = str(getattr(function, "__module__", ""))
    if isinstance(function, type):
        return function
    if isinstance(getattr(function, "__self__", function), np.ufunc):
        return lambda *args, **kwargs: function(*map(_stacked, args), **kwargs)
    special = sys.modules.get("scipy.special") if module.startswith("scipy.special") else None
    is_special = getattr(special, name, None) is function
    if is_special:
        return FUNCTIONS["special"](name) or function
    is_numpys = module in _PREFIXES and vars(sys.modules[module]).get(name, "") is function
    if not is_numpys:
        return function

    def traced(*args: Any, **kwargs: Any) -> Any:
        is_ours = name in _CONSTRUCTORS or holds_traced((args, kwargs))
        if not is_ours or "like" in kwargs or FUNCTIONS.get(_PREFIXES[module] + name) is None:
            return function(*args, **kwargs)
        if any(overrides(each, "__array_function__") for each in nested.leaves((args, kwargs))):
            return function(*args, **kwargs)
        trace = current()
        with trace.promoting("numpy" if name in _CONSTRUCTORS else trace.promotion):
            return call_function(function, args, kwargs)

    return traced


def _stacked(operand: Any) -> Any:
    return (
        FUNCTIONS["array"](operand) if type(operand) is list and holds_traced(operand) else operand
    )


def result_type(*arrays_and_dtypes: Any) -> np.dtype[Any]:
    """The dtype that NumPy's promotion gives these arrays, numbers and dtypes."""
    return np.result_type(*map(_example, arrays_and_dtypes))


def can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    """Whether a dtype, or that of an array, converts to another under NumPy's rule `casting`."""
    return np.can_cast(_example(from_), to, casting)


def _example(value: Any) -> Any:
    if isinstance(value, Symbolic):
        return value.__class__()
    return np.empty(0, value.dtype) if isinstance(value, Tensor) else value


def _function_for(ufunc: Any, is_complex: bool = False) -> Callable[..., Any] | None:
    name = ufunc.__name__
    if any(getattr(each, name, None) is ufunc for each in (np, np._core.umath)):  # type: ignore[attr-defined]
        return FUNCTIONS.get(name)
    is_special = getattr(sys.modules.get("scipy.special._ufuncs"), name, None) is ufunc
    if is_special and name in ("erf", "expit") and not is_complex:
        return FUNCTIONS[name]
    if ufunc.signature is not None or all("O" in each for each in ufunc.types):
        return None
    return FUNCTIONS["foreign ufunc"](ufunc, f"scipy.special.{name}" if is_special else name)


def call_ufunc(ufunc: Any, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_complex = isinstance(inputs[0], Tensor) and inputs[0].element.is_complex
    name, function = (
        ufunc.__name__,
        _function_for(ufunc, is_complex or isinstance(inputs[0], complex)),
    )
    if len(kwargs.get("out", ())) == 1:
        kwargs["out"] = kwargs["out"][0]
    if function is None:
        raise _unsupported(f"the ufunc {name}")
    if method == "__call__":
        return function(*inputs, **kwargs)
    if method == "outer":
        return _outer(function, *inputs, **kwargs)
    if ufunc is not getattr(np, name, None):
        raise _unsupported(f"{name}.{method}")
    if method == "reduce" and name in _REDUCTIONS:
        return FUNCTIONS[_REDUCTIONS[name]](*inputs, **{"axis": 0} | kwargs)
    if method == "reduceat" and _REDUCTIONS.get(name) in ("all", "any", *_COMBINERS.values()):
        return FUNCTIONS["ufunc.reduceat"](_REDUCTIONS[name], *inputs, **kwargs)
    if method == "accumulate" and name in _COMBINERS | _LOGICAL:
        return _accumulate(name, *inputs, **kwargs)
    if method == "at" and name in (*_COMBINERS, "subtract"):
        return _at(name, *inputs)
    if method in ("reduce", "accumulate"):
        return FUNCTIONS["ufunc.fold"](ufunc, method, *inputs, **kwargs)
    raise _unsupported(f"numpy.{name}.{method}")


def call_ufunc_on_numbers(
    ufunc: Any, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """A ufunc with a symbolic number among its operands. It stays symbolic if it can."""
    if any(isinstance(leaf, Tensor) for leaf in nested.leaves((inputs, kwargs))):
        return NotImplemented
    real = all(is_number(x) or np.asarray(x).dtype.kind in "biufc" for x in inputs)
    if active.trace and real and method == "__call__" and not kwargs and _function_for(ufunc):
        return call_ufunc(ufunc, method, inputs, kwargs)
    return getattr(ufunc, method)(*map(concrete, inputs), **kwargs)


@library("ufunc.outer")
def _outer(function: Callable[..., Any], a: ArrayLike, b: ArrayLike, **kwargs: Any) -> Any:
    a, b = as_tensor(a), as_tensor(b)
    return function(with_unit_axes(a, range(a.ndim, a.ndim + b.ndim)), b, **kwargs)


@library("ufunc.accumulate")
def _accumulate(name: str, a: ArrayLike, axis: int = 0, dtype: Any = None) -> Tensor:
    if name in _LOGICAL:
        return scan(_LOGICAL[name][1], as_tensor(a, BOOL), axis, dtype)
    return scan(_COMBINERS[name], a, axis, dtype)


@library("ufunc.at")
def _at(name: str, a: ArrayLike, key: Any, values: ArrayLike) -> None:
    a = as_tensor(a)
    require_castable(FUNCTIONS[name](as_tensor(0, a.element), values).element, a.element)
    values = as_tensor(values, a.element)
    if a.element.is_complex and name not in ("add", "subtract"):
        raise _unsupported(f"numpy.{name}.at of complex numbers")
    setitem(a, key, -values if name == "subtract" else values, _COMBINERS.get(name, "sum"))

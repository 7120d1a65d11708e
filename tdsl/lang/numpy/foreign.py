"""Other libraries' ufuncs, whose own loops run inside the kernel, and what traces of SciPy's."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tdsl.ir.dtypes import FROM_NUMPY, INT64, DType
from tdsl.ir.errors import DTypeError
from tdsl.ir.expr.scalar_ops import ScalarFunction
from tdsl.lang.numpy import elementwise, reductions, views
from tdsl.lang.numpy.elementwise import where
from tdsl.lang.numpy.library_calls import call_library
from tdsl.lang.numpy.promotion import Operand, operand
from tdsl.lang.numpy.writing import store
from tdsl.lang.tracer.context import current
from tdsl.lang.tracer.library import FUNCTIONS, library
from tdsl.lang.tracer.primitives import ArrayLike, apply, as_dtype, as_tensor, cast, fresh
from tdsl.lang.tracer.shapes import broadcast_shapes
from tdsl.lang.tracer.tensor import Tensor


class _Ufunc(ctypes.Structure):
    """The start of NumPy's PyUFuncObject."""

    _fields_ = (
        ("head", ctypes.c_char * object.__basicsize__),
        *((name, ctypes.c_int) for name in ("nin", "nout", "nargs", "identity")),
        *((name, ctypes.POINTER(ctypes.c_int64)) for name in ("functions", "data")),
        ("ntypes", ctypes.c_int),
    )


def _find_loop(ufunc: np.ufunc, dtypes: tuple[DType, ...]) -> list[int] | None:
    """The addresses of the inner loop and of its data, if a kernel can call it."""
    fields = _Ufunc.from_address(id(ufunc))
    is_plain = all(each.kind in "biu" or (each.is_float and each.bytes > 2) for each in dtypes)
    if not is_plain or (fields.nin, fields.nout, fields.ntypes) != (ufunc.nin, 1, ufunc.ntypes):
        return None
    for number, codes in enumerate(ufunc.types):
        if tuple(FROM_NUMPY.get(np.dtype(c)) for c in codes.replace("->", "")) == dtypes:
            address = fields.functions[number] if fields.functions else 0
            return [address, fields.data[number] if fields.data else 0] if address else None
    return None


def _caller(dtypes: tuple[DType, ...]) -> tuple[str, str]:
    """The name and the text of a function that passes arrays of these dtypes to an inner loop."""
    symbol, count = f"ufunc_loop_{'_'.join(map(str, dtypes))}", len(dtypes)
    parameters = ", ".join(f"ptr %array{k}" for k in range(count))
    lines = [
        f"define void @{symbol}(i64 %count, ptr %loop.slot, ptr %data.slot, {parameters}) {{",
        f"%arrays = alloca [{count} x ptr]",
        f"%steps = alloca [{count} x i64]",
        "%counts = alloca i64",
        "store i64 %count, ptr %counts",
    ]
    for k, dtype in enumerate(dtypes):
        lines += [
            f"%array{k}.slot = getelementptr ptr, ptr %arrays, i64 {k}",
            f"store ptr %array{k}, ptr %array{k}.slot",
            f"%step{k}.slot = getelementptr i64, ptr %steps, i64 {k}",
            f"store i64 {dtype.bytes}, ptr %step{k}.slot",
        ]
    lines += [
        "%loop = load ptr, ptr %loop.slot",
        "%data = load ptr, ptr %data.slot",
        "call void %loop(ptr %arrays, ptr %counts, ptr %steps, ptr %data)",
        "ret void",
    ]
    return symbol, "\n  ".join(lines) + "\n}\n"


def _resolved(ufunc: np.ufunc, operands: list[Operand], dtype: Any) -> tuple[DType, ...]:
    given = [x.dtype if isinstance(x, Tensor) else x.__class__ for x in operands]
    given = [np.dtype(bool) if each is bool else each for each in given]
    outputs = [None if dtype is None else np.dtype(dtype)] * ufunc.nout
    signature = (*[None] * ufunc.nin, *outputs)
    try:
        found = ufunc.resolve_dtypes((*given, *[None] * ufunc.nout), signature=signature)
    except TypeError as error:
        raise DTypeError(str(error)) from None
    return tuple(map(as_dtype, found))


@functools.cache
def traced_ufunc(ufunc: np.ufunc, name: str) -> Callable[..., Any]:
    @library(name, listed=False, elementwise=True)
    def function(*args: Any, out: Any = None, where: Any = True, dtype: Any = None) -> Any:
        operands, out = [operand(each) for each in args[: ufunc.nin]], args[ufunc.nin :] or out
        dtypes = _resolved(ufunc, operands, dtype)
        inputs = list(map(as_tensor, operands, dtypes))
        if current().is_on_host() and (addresses := _find_loop(ufunc, dtypes)):
            # As data, since the code outlives this process in the disk cache.
            table, (symbol, text) = as_tensor(addresses), _caller(dtypes)
            types = (INT64, INT64, *dtypes[:-1])

            def reference(loop: int, data: int, *values: Any) -> Any:
                return ufunc(*values, signature=tuple(each.numpy for each in dtypes))

            loop = ScalarFunction(name, symbol, types, dtypes[-1], text, reference, is_foreign=True)
            results = [apply(loop, [table[0], table[1], *inputs], types, dtypes[-1])]
        else:
            shape = broadcast_shapes(*[each.extents for each in inputs])
            outlines = [(shape, each) for each in dtypes[ufunc.nin :]]
            results = call_library(name, ufunc, inputs, outlines)
        targets = out if isinstance(out, tuple) else [out] * len(results)
        pairs = zip(targets, results, strict=True)
        results = [value if to is None else store(to, value, where) for to, value in pairs]
        return results[0] if ufunc.nout == 1 else tuple(results)

    return function


def _inexact(x: ArrayLike) -> Tensor:
    x = as_tensor(x)
    return x if x.element.is_inexact else as_tensor(x, as_dtype(float))


@library("special.logsumexp")
def _logsumexp(
    a: ArrayLike,
    axis: Any = None,
    b: ArrayLike = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Any:
    x = views.atleast_1d(_inexact(a))
    if b is None and not return_sign:
        return reductions.logsumexp(x, axis, keepdims=keepdims)
    dtype = elementwise.multiply(x, 1 if b is None else b).element
    x, weights = views.broadcast_arrays(cast(x, dtype), as_tensor(1 if b is None else b, dtype))
    x = where(weights == 0, -math.inf, x)
    peak = x.real.max(axis, keepdims=True, initial=-math.inf)
    peak = where(elementwise.isfinite(peak), peak, 0)
    total = (weights * elementwise.exp(x - peak)).sum(axis, keepdims=True)
    results = [
        elementwise.log(abs(total) if return_sign else total) + peak,
        elementwise.sign(total),
    ]
    size, sign = (each if keepdims else fresh(each.squeeze(axis)) for each in results)
    return (size, sign) if return_sign else size


@library("special.softmax")
def _softmax(x: ArrayLike, axis: Any = None) -> Any:
    x = _inexact(x)
    terms = elementwise.exp(x - x.max(axis, keepdims=True))
    return terms / terms.sum(axis, keepdims=True)


@library("special.log_softmax")
def _log_softmax(x: ArrayLike, axis: Any = None) -> Any:
    x = _inexact(x)
    peak = x.max(axis, keepdims=True)
    shifted = x - where(elementwise.isfinite(peak), peak, 0)
    return shifted - elementwise.log(elementwise.exp(shifted).sum(axis, keepdims=True))


def _special(name: str) -> Callable[..., Any] | None:
    """With SCIPY_ARRAY_API set, `scipy.special` holds wrappers in place of its ufuncs."""
    found = getattr(sys.modules.get("scipy.special._ufuncs"), name, None)
    return found if isinstance(found, np.ufunc) else FUNCTIONS.get(f"special.{name}")


class Special:
    """`scipy.special` as an extension of the array API."""

    def __getattr__(self, name: str) -> Any:
        if (found := _special(name)) is None:
            raise AttributeError(name)
        return found


FUNCTIONS.update({"foreign ufunc": traced_ufunc, "special": _special})

"""Other libraries' ufuncs, whose own loops run inside the kernel, and what traces of SciPy's."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tdsl.ir.dtypes import INT64, DType
from tdsl.ir.errors import DTypeError
from tdsl.ir.expr.scalar_ops import ScalarFunction
from tdsl.lang.numpy import elementwise, reductions, views
from tdsl.lang.numpy.addresses import ufunc_loop
from tdsl.lang.numpy.elementwise import log, log1p, where
from tdsl.lang.numpy.library_calls import call_library
from tdsl.lang.numpy.promotion import Operand, operand
from tdsl.lang.numpy.writing import store
from tdsl.lang.tracer.context import current
from tdsl.lang.tracer.library import FUNCTIONS, library
from tdsl.lang.tracer.primitives import ArrayLike, apply, as_dtype, as_tensor, cast, fresh
from tdsl.lang.tracer.shapes import broadcast_shapes
from tdsl.lang.tracer.tensor import Tensor


def _ndtr(x: Tensor) -> Tensor:
    """`gelu` keeps the tail's precision, and is this times `x`."""
    x = x.clip(-40, 40)
    return where(abs(x) < 1e-8, 0.5 + x / math.sqrt(math.tau), elementwise.gelu(x) / x)


def _logit(p: Tensor) -> Tensor:
    """The logarithm of a ratio near 1 would lose its precision."""
    nearer = elementwise.minimum(p, 1 - p)
    size = where(nearer < 1e-20, -log(nearer), log1p((1 - 2 * nearer) / nearer))
    return where(p < 0.5, -size, size)


# Those of SciPy's that are a few of the compiler's own operations.
_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "ndtr": _ndtr,
    "logit": _logit,
    "log_expit": lambda x: elementwise.minimum(x, 0) - log1p(elementwise.exp(-abs(x))),
    "xlogy": lambda x, y: where((x == 0) & (y == y), 0, x * log(y)),
    "xlog1py": lambda x, y: where((x == 0) & (y == y), 0, x * log1p(y)),
    "entr": lambda x: where(x < 0, -math.inf, where(x == 0, 0, -x * log(x))),
    "log1p": log1p,
    "expm1": elementwise.expm1,
}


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
        is_plain = all(x.kind in "biu" or (x.is_float and x.bytes > 2) for x in dtypes)
        is_fused = is_plain and ufunc.nout == 1 and current().is_on_host()
        formula = _FORMULAS.get(name.removeprefix("scipy.special.")) if "." in name else None
        if formula and dtypes[-1].is_float:
            results = [formula(*inputs)]
        elif is_fused and (addresses := ufunc_loop(ufunc, dtypes)):
            table = as_tensor(addresses)
            types = (INT64, INT64, *dtypes[:-1])

            def reference(loop: int, data: int, *values: Any) -> Any:
                return ufunc(*values, signature=tuple(each.numpy for each in dtypes))

            loop = ScalarFunction(name, "", types, dtypes[-1], "", reference, is_foreign=True)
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

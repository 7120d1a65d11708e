"""Libraries' objects that an op can use on its data: `np.vectorize` and sparse matrices.

Their attributes are read through stand-ins, so that arrays are inputs and the rest is guarded.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tdsl.ir.errors import BoundsError, DTypeError, ShapeError, TraceError
from tdsl.lang.control.calls import callee
from tdsl.lang.numpy.assembling import as_users_code
from tdsl.lang.numpy.compaction import repeat_by_counts
from tdsl.lang.numpy.constants import holds_tensor
from tdsl.lang.numpy.creation import arange, zeros
from tdsl.lang.numpy.indexing import setitem
from tdsl.lang.numpy.segments import for_each, reduce_segments
from tdsl.lang.numpy.views import broadcast_arrays
from tdsl.lang.state.callbacks import callback
from tdsl.lang.tracer import dynamic, nested
from tdsl.lang.tracer.context import current
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import as_number, as_tensor
from tdsl.lang.tracer.shapes import describe, equate, extent


class Vectorized:
    """`np.vectorize`, as a loop over the elements."""

    def __init__(
        self,
        pyfunc: Any = None,
        otypes: Any = None,
        doc: Any = None,
        excluded: Any = None,
        cache: bool = False,
        signature: Any = None,
    ) -> None:
        self.pyfunc, self.otypes = pyfunc, otypes
        self.excluded, self.signature = excluded, signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.pyfunc is None:  # as a decorator with options
            (function,) = args
            return Vectorized(function, self.otypes, None, self.excluded, False, self.signature)
        return _vectorized(self, args, kwargs)


def _check_first(function: Any, dtypes: Any, constants: Any, firsts: dict[Any, Any]) -> None:
    """Without `otypes`, NumPy converts all results to the type of the first, which may differ."""
    results = _call_with(function, constants | firsts)
    found = [np.asarray(each).dtype for each in nested.leaves(results)]
    if found != dtypes:
        raise DTypeError(
            f"np.vectorize would make every result {found[0]}, as the first is, though the "
            f"function can return {dtypes[0]}; give it otypes"
        )


def _call_with(function: Any, arguments: dict[Any, Any]) -> Any:
    positional = [arguments[k] for k in range(sum(type(key) is int for key in arguments))]
    return function(*positional, **{k: x for k, x in arguments.items() if type(k) is str})


@library("vectorize", listed=False)
def _vectorized(self: Any, args: Any, kwargs: Any) -> Any:
    if self.signature is not None:
        raise TraceError("signature= is not supported; use tdsl.vmap")
    given, function = dict(enumerate(args)) | kwargs, current().outside.followed(self.pyfunc)
    constants = {key: value for key, value in given.items() if key in (self.excluded or ())}
    keys = [key for key in given if key not in constants]
    arrays = list(broadcast_arrays(*[given[key] for key in keys]))

    def one(*elements: Any) -> Any:
        numbers = dict(zip(keys, map(as_number, elements), strict=True))
        return nested.map_leaves(as_tensor, _call_with(callee(function), constants | numbers))

    found = for_each(one, arrays, arrays[0].ndim)
    results = list(nested.leaves(found))
    if self.otypes is None:
        firsts = {key: x[(0,) * x.ndim] for key, x in zip(keys, arrays, strict=True)}
        dtypes = [each.dtype for each in results]
        as_users_code(callback, _check_first, None, self.pyfunc, dtypes, constants, firsts)
    else:
        results = [x.astype(each) for x, each in zip(results, self.otypes, strict=True)]
    return tuple(results) if isinstance(found, tuple) else results[0]


@library("sparse product", listed=False)
def _product(matrix: Any, other: Any, is_transposed: bool = False) -> Any:
    x, (rows, columns) = as_tensor(other), matrix._shape[:: -1 if is_transposed else 1]
    if x.ndim not in (1, 2) or not equate(x.extents[0], extent(columns)):
        raise ShapeError(f"a matrix of {columns} columns cannot multiply {describe(x.extents)}")
    data = as_tensor(matrix.data)[(..., *[None] * (x.ndim - 1))]
    if matrix._format == "coo":
        to, source = matrix.coords[:: -1 if is_transposed else 1]
    else:
        source, starts = as_tensor(matrix.indices), as_tensor(matrix.indptr)
        lengths = starts[1:] - starts[:-1]
        is_wrong = (lengths < 0).any() | (starts[0] != 0) | (starts[-1] != data.shape[0])
        dynamic.fail_if(is_wrong.node, BoundsError, "indptr does not cut the elements into rows")
        if (matrix._format == "csr") != is_transposed:
            terms = data * x[source]
            return reduce_segments("sum", terms, starts[:-1], lengths, dtype=terms.dtype)
        to, source = source, repeat_by_counts(arange(lengths.size), lengths, 0)
    terms = data * x[source]
    totals = zeros((rows, *x.shape[1:]), terms.dtype)
    setitem(totals, to, terms, "sum")
    return totals


class _Transposed:
    def __init__(self, matrix: Any, real: Callable[[], Any]) -> None:
        self.T, self._real = matrix, functools.cache(real)

    def __matmul__(self, other: Any) -> Any:
        return _product(self.T, other, True) if holds_tensor(other) else self._real() @ other

    dot = __matmul__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real(), name)


def attribute(stand_in: Any, kind: type, name: str, usual: Callable[[], Any]) -> Any:
    """A method or a property of such an object. `usual` gives the library's own."""

    def method(traced: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (traced if holds_tensor(args) else usual())(*args, **kwargs)

    if kind is np.vectorize:
        is_call = name == "__call__"
        return (lambda *args, **kwargs: _vectorized(stand_in, args, kwargs)) if is_call else usual()
    if getattr(kind, "_format", "") not in ("csr", "csc", "coo") or len(stand_in._shape) != 2:
        return usual()
    if name in ("__matmul__", "dot"):
        return method(lambda x: _product(stand_in, x))
    if name == "__rmatmul__":
        return method(lambda x: _product(stand_in, x.T, True).T)
    if name == "T":
        return _Transposed(stand_in, usual)
    return stand_in._shape if name == "shape" else usual()

"""Medians and quantiles, by a sorting network where the axis is short and by ranks elsewhere."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from tdsl.ir.dtypes import FLOAT64, INT64
from tdsl.ir.errors import DTypeError, ShapeError, TraceError
from tdsl.ir.expr.expression import ZERO
from tdsl.ir.graph.nodes import Constant
from tdsl.lang.numpy.creation import full
from tdsl.lang.numpy.elementwise import isnan, where
from tdsl.lang.numpy.joining import stack
from tdsl.lang.numpy.order_statistics import order_statistics
from tdsl.lang.numpy.ordering import is_short, network
from tdsl.lang.numpy.promotion import reduction_types
from tdsl.lang.numpy.views import moveaxis, reshaped, with_unit_axes
from tdsl.lang.numpy.writing import store
from tdsl.lang.tracer import nested
from tdsl.lang.tracer.context import DomainError, add_check
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import ArrayLike, arithmetic_dtype, as_tensor, cast, fresh
from tdsl.lang.tracer.shapes import count, extent, normalize_axes
from tdsl.lang.tracer.symbolic import Symbolic, concrete, is_number, number
from tdsl.lang.tracer.tensor import Tensor

# Hyndman and Fan's alpha and beta, for the methods that interpolate.
_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}


class _Samples:
    """The elements along some axes, in order. `size` is their number, for each row if it varies."""

    def __init__(self, a: ArrayLike, axis: Any, skips_nan: bool, is_fixed: bool) -> None:
        x = as_tensor(a)
        self.axes = normalize_axes(axis, x.ndim)
        kept = x.ndim - len(self.axes)
        x = moveaxis(x, self.axes, range(kept, x.ndim))
        self.rows, self.dtype, length = x.extents[:kept], x.element, count(x.extents[kept:])
        self.skips_nan = skips_nan and x.element.is_inexact
        self.is_empty = length is ZERO
        self.size: Any = number(length)
        self._wires: list[Tensor] = []
        if self.is_empty:
            return
        if is_fixed and not self.skips_nan and not x.element.is_complex and is_short(length):
            places = itertools.product(*[range(concrete(n)) for n in x.shape[kept:]])
            self._wires = network([x[(..., *place)] for place in places])
            self.size = len(self._wires)
            return
        flat = reshaped(x, (*self.rows, extent(length)))
        if length.is_dynamic:  # a NaN after the elements stands in for them if there are none
            add_check(as_tensor(self.size == 0).node, ShapeError, "there are no elements")
        self._flat = flat
        self.size = (~isnan(flat)).sum(-1) if self.skips_nan else as_tensor(self.size)

    def at(self, *places: Any) -> list[Tensor]:
        """The elements at whole numbers that broadcast against the rows, or at the nearest end.

        Each of `places` is equal to the one before, or one more.
        """
        places = tuple(np.maximum(np.minimum(each, self.size - 1), 0) for each in places)
        if self._wires:
            return list(map(self._wires_at, places))
        found = order_statistics(self._flat, [as_tensor(each, INT64) for each in places])
        if self.skips_nan or not self.dtype.is_inexact:
            return found
        has_nan = isnan(self._flat).any(-1)
        return [where(has_nan, math.nan, each) for each in found]

    def _wires_at(self, places: Any) -> Tensor:
        picked = [self._wires[int(each)] for each in np.ravel(places)]
        if not np.ndim(places):
            return picked[0]
        leading = np.shape(places)[: np.ndim(places) - len(self.rows)]
        return as_tensor(stack(picked).reshape(*leading, *self.rows))

    def finish(self, result: Tensor, keepdims: bool, out: Any) -> Tensor:
        added = result.ndim - len(self.rows)
        result = with_unit_axes(result, [added + k for k in self.axes]) if keepdims else result
        return fresh(result) if out is None else store(out, result, casting="unsafe")


def _median(a: ArrayLike, axis: Any, out: Any, keepdims: bool, skips_nan: bool) -> Tensor:
    samples = _Samples(a, axis, skips_nan, is_fixed=True)
    dtype = reduction_types("mean", samples.dtype)[1]
    if samples.is_empty:
        return samples.finish(full(samples.rows, math.nan, dtype), keepdims, out)
    size = samples.size
    low, high = (cast(x, arithmetic_dtype(dtype)) for x in samples.at((size - 1) // 2, size // 2))
    return samples.finish(cast(where(size % 2 == 1, low, (low + high) / 2), dtype), keepdims, out)


def _position(method: str, n: Any, q: Any) -> tuple[Any, Any]:
    """The element at or before each quantile, and the weight of the next if that has one.

    These are NumPy's functions so that they serve both known numbers and tensors.
    """
    if method in ("lower", "higher", "nearest"):
        rounding = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}[method]
        return rounding((n - 1) * q), None
    if method in ("linear", "midpoint"):
        exact = (n - 1) * q
    elif method in _PLOTTING_POSITIONS:
        alpha, beta = _PLOTTING_POSITIONS[method]
        exact = n * q + (alpha + q * (1 - alpha - beta)) - 1
    elif method in ("inverted_cdf", "averaged_inverted_cdf", "closest_observation"):
        exact = n * q - (1.5 if method == "closest_observation" else 1)
    else:
        raise DomainError(f"there is no method {method!r}")
    before = np.floor(exact)
    is_between = exact > before
    if method == "inverted_cdf":
        return before + is_between, None
    if method == "closest_observation":
        return before + (is_between | (before % 2 == 0)), None
    if method == "midpoint":
        return before, 0.5 * is_between
    return before, 0.5 + 0.5 * is_between if method == "averaged_inverted_cdf" else exact - before


def _fractions(q: Any, whole: int) -> Any:
    """A NumPy array if they are known while tracing, and otherwise a tensor."""
    message = f"q must lie between 0 and {whole}"
    if isinstance(q, Tensor) and isinstance(q.node, Constant):
        q = q.node.array
    if any(isinstance(each, Tensor | Symbolic) for each in nested.leaves(q)):
        q = as_tensor(q, FLOAT64) / whole
        add_check((~((q >= 0) & (q <= 1))).any().node, DomainError, message)
        return q
    q = np.asarray(q, np.float64) / whole
    if not ((q >= 0) & (q <= 1)).all():
        raise DomainError(message)
    return q


def _quantile(samples: _Samples, q: Any, method: str, weight_dtype: Any) -> Tensor:
    if samples.is_empty:
        if not samples.skips_nan:
            raise ShapeError("there are no elements")
        return full((*np.shape(q), *samples.rows), math.nan, samples.dtype)
    q = q[(..., *[None] * len(samples.rows))] if np.ndim(q) else q
    before, weight = _position(method, samples.size, q)
    if weight is None:
        return samples.at(before)[0]
    (low, high), weight = samples.at(before, before + 1), as_tensor(weight)
    own, other = cast(weight, weight_dtype), cast(1 - weight, weight_dtype)
    return where(weight >= 0.5, high - (high - low) * other, low + (high - low) * own)


def _define_median(name: str, doc: str) -> Any:
    def function(
        a: ArrayLike,
        axis: Any = None,
        out: Any = None,
        overwrite_input: bool = False,
        keepdims: bool = False,
    ) -> Tensor:
        return _median(a, axis, out, keepdims, name.startswith("nan"))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return library()(function)


def _define_quantile(name: str, doc: str) -> Any:
    def function(
        a: ArrayLike,
        q: ArrayLike,
        axis: Any = None,
        out: Any = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: None = None,
    ) -> Tensor:
        x, fractions = as_tensor(a), _fractions(q, 100 if "percent" in name else 1)
        if x.element.is_complex:
            raise DTypeError("not defined for complex numbers; take the real part or abs first")
        if weights is not None:
            raise TraceError(
                "weights= is not supported; use searchsorted on the sum of the weights"
            )
        samples = _Samples(x, axis, name.startswith("nan"), not isinstance(fractions, Tensor))
        weight = x.element if is_number(q) else as_tensor(q).element
        result = _quantile(samples, fractions, method, weight if weight.is_float else FLOAT64)
        return samples.finish(result, keepdims, out)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return library()(function)


median = _define_median("median", "The middle element along `axis`, or the mean of two.")
nanmedian = _define_median("nanmedian", "As `median`, of the elements that are not NaN.")
quantile = _define_quantile(
    "quantile", "The quantiles `q`, from 0 to 1, by any of NumPy's methods."
)
nanquantile = _define_quantile("nanquantile", "As `quantile`, of the elements that are not NaN.")
percentile = _define_quantile("percentile", "As `quantile`, with `q` from 0 to 100.")
nanpercentile = _define_quantile("nanpercentile", "As `percentile`, of those that are not NaN.")

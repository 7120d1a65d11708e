"""Reductions and scans."""

from __future__ import annotations

import builtins
import math
from typing import Any

from tdsl.ir.dtypes import BOOL, FLOAT64, INT64, DType
from tdsl.ir.errors import DTypeError, ShapeError
from tdsl.ir.expr.expression import ONE, ZERO, Expr
from tdsl.ir.records import record
from tdsl.lang.numpy import elementwise
from tdsl.lang.numpy.conditioning import isclose
from tdsl.lang.numpy.promotion import reduction_types
from tdsl.lang.numpy.selection import selection_of
from tdsl.lang.numpy.ufuncs import converted
from tdsl.lang.numpy.views import reshaped, with_unit_axes
from tdsl.lang.numpy.writing import fitted, store
from tdsl.lang.tracer import dynamic, primitives
from tdsl.lang.tracer.context import DomainError, add_check, current
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import (
    ArrayLike,
    as_dtype,
    as_tensor,
    cast,
    fresh,
    from_parts,
    parts,
)
from tdsl.lang.tracer.shapes import (
    as_shape,
    broadcasts_to,
    count,
    describe,
    flat_position,
    normalize_axes,
    normalize_axis,
)
from tdsl.lang.tracer.symbolic import is_number, number
from tdsl.lang.tracer.tensor import Tensor

_BINARY = {
    "sum": elementwise.add,
    "prod": elementwise.multiply,
    "max": elementwise.maximum,
    "min": elementwise.minimum,
}


@record
class _Domain:
    """The elements that a reduction combines."""

    x: Tensor
    axes: tuple[int, ...]
    mask: Tensor | None
    keepdims: bool

    def combine(self, combiner: str, x: Tensor, compute: DType, dtype: DType) -> Tensor:
        if compute.is_complex and combiner != "sum":
            from tdsl.lang.numpy.complex_reductions import identity_of, reduce

            x = cast(x, compute)
            x = x if self.mask is None else elementwise.where(self.mask, x, identity_of(combiner))
            return fresh(reduce(combiner, x, self.axes))
        if self.mask is not None:
            identity = {"sum": 0, "prod": 1, "max": compute.lowest, "min": compute.highest}
            x = elementwise.where(
                self.mask, cast(x, compute), as_tensor(identity[combiner], compute)
            )
        return primitives.reduce(combiner, [x], self.axes, compute, dtype)

    def size(self) -> Any:
        """A Python int, or under a mask, a tensor."""
        if self.mask is None:
            return number(count(self.x.extents[axis] for axis in self.axes))
        return primitives.reduce(
            "sum", [fitted(self.mask, self.x.extents)], self.axes, INT64, INT64
        )

    def require_elements(self) -> None:
        if builtins.any(self.x.extents[axis] is ZERO for axis in self.axes):
            raise ShapeError(
                f"axes {self.axes} of shape {describe(self.x.extents)} hold no element, and this "
                "reduction has no identity"
            )
        for length in (self.x.extents[axis] for axis in self.axes):
            if length.is_dynamic:
                message = "an axis holds no element, and this reduction has no identity"
                dynamic.require(length > 0, ShapeError, message)
        if self.mask is not None:
            message = "the mask picks no element, and this reduction has no identity; pass initial="
            add_check((self.size() == 0).any().node, ShapeError, message)

    def restore(self, result: Tensor) -> Tensor:
        """A result with the reduced axes back, so that it broadcasts against the input."""
        return with_unit_axes(result, self.axes) if self.axes else result

    def finish(self, result: Tensor, out: Any = None) -> Tensor:
        result = fresh(self.restore(result)) if self.keepdims else result
        return _deliver(result, out)


def _deliver(result: Tensor, out: Any) -> Tensor:
    if out is None:
        return result
    shape = as_tensor(out).extents
    if not (broadcasts_to(shape, result.extents) and broadcasts_to(result.extents, shape)):
        raise ShapeError(f"out has shape {describe(shape)}, not {describe(result.extents)}")
    return store(out, result, casting="unsafe")


def _domain(a: ArrayLike, axis: Any, keepdims: bool, where: ArrayLike = True) -> _Domain:
    if where is True and (chosen := selection_of(a)) and not chosen.is_better_gathered():
        axes, first, extra = normalize_axes(axis, a.ndim), chosen.axes.start, len(chosen.axes) - 1
        if first in axes and not (keepdims and extra) and chosen.axes:
            others = [k + extra * (k > first) for k in axes if k != first]
            axes = tuple(sorted([*chosen.axes, *others]))
            return _Domain(chosen.values, axes, chosen.mask, keepdims)
    x = as_tensor(a)
    mask = None if where is True else fitted(as_tensor(where, BOOL), x.extents)
    if not x.ndim and isinstance(axis, int) and axis in (0, -1):
        axis = None
    return _Domain(x, tuple(sorted(normalize_axes(axis, x.ndim))), mask, bool(keepdims))


def _typed(name: str, x: Tensor, dtype: Any) -> tuple[Tensor, DType, DType]:
    """The input, rounded to a requested dtype, and the dtypes of the accumulator and result."""
    compute, result = reduction_types(name, x.element, None if dtype is None else as_dtype(dtype))
    return converted(x, result), compute, result


def _fold(name: str, domain: _Domain, dtype: Any, initial: Any, out: Any) -> Tensor:
    if initial is None and name in ("max", "min"):
        domain.require_elements()
    x, compute, result = _typed(name, domain.x, dtype)
    if initial is None:
        return domain.finish(domain.combine(name, x, compute, result), out)
    total = _BINARY[name](as_tensor(initial, result), domain.combine(name, x, compute, compute))
    return domain.finish(cast(total, result), out)


@library()
def sum(
    a: ArrayLike,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Tensor:
    """The sum along `axis`: an int, a tuple, or None for all."""
    return _fold("sum", _domain(a, axis, keepdims, where), dtype, initial, out)


@library()
def prod(
    a: ArrayLike,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Tensor:
    """The product along `axis`."""
    return _fold("prod", _domain(a, axis, keepdims, where), dtype, initial, out)


@library("max", "amax")
def max(
    a: ArrayLike,
    axis: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Tensor:
    """The largest element along `axis`; NaN if there is one."""
    return _fold("max", _domain(a, axis, keepdims, where), None, initial, out)


@library("min", "amin")
def min(
    a: ArrayLike,
    axis: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Tensor:
    """The smallest element along `axis`; NaN if there is one."""
    return _fold("min", _domain(a, axis, keepdims, where), None, initial, out)


@library()
def ptp(a: ArrayLike, axis: Any = None, out: Any = None, keepdims: bool = False) -> Tensor:
    """The largest element minus the smallest."""
    return _deliver(max(a, axis, None, keepdims) - min(a, axis, None, keepdims), out)


def _truth(name: str, combiner: str, domain: _Domain, out: Any) -> Tensor:
    dtype = reduction_types(name, domain.x.element)[1]
    return domain.finish(cast(domain.combine(combiner, domain.x, BOOL, BOOL), dtype), out)


@library()
def all(
    a: ArrayLike, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Tensor:
    """Whether no element along `axis` is zero."""
    return _truth("all", "min", _domain(a, axis, keepdims, where), out)


@library()
def any(
    a: ArrayLike, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Tensor:
    """Whether some element along `axis` is not zero."""
    return _truth("any", "max", _domain(a, axis, keepdims, where), out)


@library()
def count_nonzero(a: ArrayLike, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The number of elements along `axis` that are not zero."""
    domain = _domain(a, axis, keepdims)
    types = reduction_types("count_nonzero", domain.x.element)
    return domain.finish(domain.combine("sum", cast(domain.x, BOOL), *types))


@library()
def allclose(
    a: ArrayLike, b: ArrayLike, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `isclose` holds everywhere."""
    return all(isclose(a, b, rtol, atol, equal_nan))


@library()
def sum_to_size(a: ArrayLike, shape: Any) -> Tensor:
    """Undo a broadcast from `shape`, by summing along the axes that it would stretch."""
    a, target = as_tensor(a), as_shape(shape)
    if not broadcasts_to(target, a.extents):
        raise ShapeError(f"shape {describe(target)} does not broadcast to {describe(a.extents)}")
    added = a.ndim - len(target)
    stretched = [k for k, n in enumerate(target, added) if n is ONE and a.extents[k] is not ONE]
    axes = (*range(added), *stretched)
    if not axes and current().promotion == "torch":
        return fresh(a)
    return fresh(reshaped(sum(a, axes), target))


def _position_of(name: str, a: ArrayLike, axis: Any, out: Any, keepdims: bool) -> Tensor:
    if isinstance(axis, tuple | list):
        raise DTypeError(f"axis must be an integer or None, not {axis!r}")
    domain = _domain(as_tensor(a)[...], axis, keepdims)  # the view is no selection
    domain.require_elements()
    x, axes = domain.x, domain.axes
    if x.element.is_complex:
        from tdsl.lang.numpy.complex_reductions import is_extreme

        x, name = is_extreme(name.removeprefix("arg"), x, axes), "argmax"

    def position(*positions: Expr) -> Expr:
        return flat_position([positions[k] for k in axes], [x.extents[k] for k in axes])

    inputs = [x, primitives.iota(x.extents, position)]
    return domain.finish(
        primitives.reduce(name, inputs, axes, *reduction_types(name, x.element)), out
    )


@library()
def argmax(a: ArrayLike, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first largest element, or of the first NaN."""
    return _position_of("argmax", a, axis, out, keepdims)


@library()
def argmin(a: ArrayLike, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element, or of the first NaN."""
    return _position_of("argmin", a, axis, out, keepdims)


def _mean(domain: _Domain, x: Tensor, compute: DType) -> Tensor:
    total = domain.combine("sum", x, compute, compute)
    size = as_tensor(domain.size(), compute.part if compute.is_inexact else INT64)
    if compute.is_complex:
        return from_parts(*[each / size for each in parts(total)])
    return elementwise.divide(total, size)


@library()
def mean(
    a: ArrayLike,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> Tensor:
    """The arithmetic mean along `axis`; NaN of no elements."""
    domain = _domain(a, axis, keepdims, where)
    x, compute, result = _typed("mean", domain.x, dtype)
    return domain.finish(cast(_mean(domain, x, compute), result), out)


@library()
def average(
    a: ArrayLike,
    axis: Any = None,
    weights: ArrayLike = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    """The mean, with `weights` of the shape of `a`, or of its extent along `axis`."""
    if weights is None:
        result = mean(a, axis, keepdims=keepdims)
        terms = as_tensor(as_tensor(a).size / result.size, result.element) if returned else result
        return (result, fitted(terms, result.extents)) if returned else result
    a, weights = as_tensor(a), as_tensor(weights)
    if weights.ndim != a.ndim:
        if axis is None or weights.ndim != 1:
            raise ShapeError(
                f"weights {describe(weights.extents)} need an axis of {describe(a.extents)}"
            )
        kept = normalize_axis(axis, a.ndim)
        weights = with_unit_axes(weights, [k for k in range(a.ndim) if k != kept])
    dtype = (a * weights * 1.0).element
    dtype = dtype if a.element.is_inexact or dtype.is_complex else FLOAT64
    weights = fitted(cast(weights, dtype), a.extents)
    total = sum(weights, axis, keepdims=keepdims)
    add_check(any(total == 0).node, DomainError, "the weights sum to zero")
    result = elementwise.divide(sum(a * weights, axis, keepdims=keepdims), total)
    return (result, total) if returned else result


def _squared_deviations(domain: _Domain, x: Tensor, compute: DType) -> Tensor:
    if compute.is_complex:
        return elementwise.add(*[_squared_deviations(domain, y, compute.part) for y in parts(x)])
    if compute is FLOAT64 or domain.mask is not None or ZERO in x.extents:
        deviations = x - domain.restore(_mean(domain, x, compute))
        return domain.combine("sum", deviations * deviations, compute, compute)
    # One pass. Measured from the first element, the sum of squares is at most n times the result,
    # so what the subtraction cancels is within the spare bits of float64.
    shape = tuple(ONE if k in domain.axes else n for k, n in enumerate(x.extents))
    first = primitives.without_derivative(primitives.reindex(x, "slice", shape, lambda *i: i))
    shifted = cast(x, FLOAT64) - cast(first, FLOAT64)
    total = domain.combine("sum", shifted, FLOAT64, FLOAT64)
    squares = domain.combine("sum", shifted * shifted, FLOAT64, FLOAT64)
    return elementwise.maximum(squares - total * total / domain.size(), 0)


def _variance(domain: _Domain, dtype: Any, ddof: Any, correction: Any, root: bool) -> Tensor:
    if correction is not None and not (is_number(ddof) and ddof == 0):
        raise DomainError("pass either ddof or correction, not both")
    x, compute, result = _typed("var", domain.x, dtype)
    if not compute.is_inexact:
        raise DTypeError(f"dtype must be a floating type, not {compute.numpy}")
    squares = _squared_deviations(domain, cast(x, compute), compute)
    lost = as_tensor(ddof if correction is None else correction, squares.element)
    variance = squares / elementwise.maximum(as_tensor(domain.size(), squares.element) - lost, 0)
    return cast(
        elementwise.sqrt(variance) if root else variance, result.part if dtype is None else result
    )


@library()
def var(
    a: ArrayLike,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    correction: Any = None,
) -> Tensor:
    """The variance along `axis`, with divisor `n - ddof`. `correction` is another name for ddof."""
    domain = _domain(a, axis, keepdims, where)
    return domain.finish(_variance(domain, dtype, ddof, correction, root=False), out)


@library()
def std(
    a: ArrayLike,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    correction: Any = None,
) -> Tensor:
    """The square root of `var`."""
    domain = _domain(a, axis, keepdims, where)
    return domain.finish(_variance(domain, dtype, ddof, correction, root=True), out)


@library()
def var_mean(
    a: ArrayLike, axis: Any = None, *, dtype: Any = None, keepdims: bool = False, **options: Any
) -> tuple[Tensor, Tensor]:
    """`var` and `mean`. Takes `ddof` or `correction`."""
    return var(a, axis, dtype, keepdims=keepdims, **options), _mean_like(
        a, axis, dtype, keepdims, options
    )


@library()
def std_mean(
    a: ArrayLike, axis: Any = None, *, dtype: Any = None, keepdims: bool = False, **options: Any
) -> tuple[Tensor, Tensor]:
    """`std` and `mean`. Takes `ddof` or `correction`."""
    return std(a, axis, dtype, keepdims=keepdims, **options), _mean_like(
        a, axis, dtype, keepdims, options
    )


def _mean_like(a: ArrayLike, axis: Any, dtype: Any, keepdims: bool, options: Any) -> Tensor:
    return mean(a, axis, dtype, keepdims=keepdims, where=options.get("where", True))


@library()
def logsumexp(a: ArrayLike, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(a)))` along `axis`, without overflow."""
    domain = _domain(a, axis, keepdims)
    x, compute, result = _typed("logsumexp", domain.x, None)
    peak = domain.combine("max", elementwise.real(x), compute.part, compute.part)
    peak = elementwise.where(elementwise.isfinite(peak), peak, 0)
    terms = elementwise.exp(cast(x, compute) - domain.restore(peak))
    return domain.finish(
        cast(elementwise.log(domain.combine("sum", terms, compute, compute)) + peak, result)
    )


def _skipping_nan(function: Any) -> Any:
    name = function.__name__

    def reduction(a: ArrayLike, axis: Any = None, *args: Any, **options: Any) -> Tensor:
        a = as_tensor(a)
        if not a.element.is_inexact:
            return function(a, axis, *args, **options)
        present = elementwise.logical_and(a == a, options.pop("where", True))
        if name not in ("max", "min") or "initial" in options:
            return function(a, axis, *args, where=present, **options)
        _domain(a, axis, False).require_elements()
        worst = -math.inf if name == "max" else math.inf
        best = function(a, axis, *args, where=present, initial=worst, **options)
        return elementwise.where(any(present, axis, *args, **options), best, math.nan)

    reduction.__name__ = reduction.__qualname__ = f"nan{name}"
    reduction.__doc__ = f"As `{name}`, over the elements that are not NaN."
    return library()(reduction)


nansum, nanprod, nanmean, nanvar, nanstd, nanmax, nanmin = map(
    _skipping_nan, (sum, prod, mean, var, std, max, min)
)

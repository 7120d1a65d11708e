"""Arrays as their memory: `strides`, `as_strided` and `flat`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tdsl.ir.errors import BoundsError, TraceError
from tdsl.ir.expr import index
from tdsl.ir.expr.expression import ONE, ZERO
from tdsl.lang.numpy import layout
from tdsl.lang.numpy.creation import arange
from tdsl.lang.numpy.views import ravel
from tdsl.lang.tracer.context import decide
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import ArrayLike, as_tensor, view
from tdsl.lang.tracer.shapes import extent, integer
from tdsl.lang.tracer.symbolic import number
from tdsl.lang.tracer.tensor import Tensor


@library("ndarray.strides")
def strides_of(x: Tensor) -> tuple[Any, ...]:
    base = x.lineage()[-1]
    is_one_of_several = base._aliases and not base.is_argument  # after a loop or a branch
    steps = None if is_one_of_several or {ONE, ZERO} & {*x.extents} else layout.strides(x)
    if steps is None:
        raise TraceError("NumPy's strides for this array are not known; use sliding_window_view")
    return tuple(number(each * x.itemsize) for each in steps)


@library()
def as_strided(
    x: ArrayLike,
    shape: Any = None,
    strides: Any = None,
    subok: bool = False,
    writeable: bool = True,
) -> Tensor:
    x = as_tensor(x)
    own = strides_of(x)
    unit = integer(own[0] if x.ndim == 1 else x.itemsize)
    given = list(map(integer, own if strides is None else strides))
    if not (x.ndim == 1 or layout.is_contiguous(x)) or decide(unit.equals(0)):
        raise TraceError("the array must be a vector or contiguous; use sliding_window_view")
    extents, steps = tuple(map(extent, x.shape if shape is None else shape)), []
    for each in given:
        if (step := index.exact_quotient(each, unit)) is None:
            step = each // unit if decide((each % unit).equals(0)) else None
        if step is None or decide(step < 0):
            raise TraceError("each stride must be a whole number of the array's own steps")
        steps.append(step)

    def offset(*at: Any) -> Any:
        return sum((i * step for i, step in zip(at, steps, strict=True)), ZERO)

    if ZERO not in extents and not decide(offset(*[n - 1 for n in extents]) < integer(x.size)):
        raise BoundsError("the view reaches beyond the array")
    result = view(ravel(x), "windows", extents, lambda *at: [offset(*at)])
    result.read_only = "the elements of a view from as_strided may overlap"
    return result


class Flat:
    """The elements in row-major order, whatever the array's strides."""

    def __init__(self, array: Tensor) -> None:
        self.base = array

    def __len__(self) -> int:
        return len(self.base.ravel())

    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return self.base.ravel()[key].copy()

    def __setitem__(self, key: Any, value: Any) -> None:
        x = self.base
        if x.ndim < 2 or layout.is_contiguous(x):
            x.reshape(-1)[key] = value
            return
        rest, positions = arange(x.size)[key], []
        for length in x.shape[:0:-1]:
            rest, position = divmod(rest, length)
            positions.append(position)
        x[(rest, *positions[::-1])] = value


library("ndarray.flat")(lambda x: Flat(x))

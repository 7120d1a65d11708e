"""Functions that give the same elements another shape, order or dtype."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from tdsl.ir.dtypes import DType
from tdsl.ir.errors import DTypeError, ShapeError, TraceError
from tdsl.ir.expr import index
from tdsl.ir.expr.expression import ONE, ZERO, Expr
from tdsl.ir.graph.nodes import Cut, Shape, axes_of
from tdsl.ir.specs import Home, Memory, TensorSpec, block_float
from tdsl.lang.numpy import layout
from tdsl.lang.numpy.promotion import require_castable
from tdsl.lang.numpy.selection import selection_of
from tdsl.lang.tracer import primitives, shapes
from tdsl.lang.tracer.context import DomainError, decide
from tdsl.lang.tracer.library import FUNCTIONS, library
from tdsl.lang.tracer.primitives import ArrayLike, as_dtype, as_tensor, cast, fresh
from tdsl.lang.tracer.shapes import (
    as_sequence,
    as_shape,
    count,
    describe,
    equate,
    extent,
    flat_position,
    integer,
    normalize_axes,
    normalize_axis,
)
from tdsl.lang.tracer.tensor import Tensor, View

Group = tuple[list[int], list[int]]  # axes of the old shape, and the axes that they become


def _require_order(order: str | None, *supported: str) -> None:
    if order is not None and order not in supported:
        raise TraceError(f"order={order!r} is not supported")


@library(elementwise=True)
def copy(a: ArrayLike, order: str = "K") -> Tensor:
    """The same values, in an array that later writes to `a` do not reach."""
    _require_order(order, "C", "K", "A", "F")
    a = as_tensor(a)
    if order == "F":
        return transpose(copy(transpose(a), "C"))
    result = fresh(a)
    result.origin = None if order == "C" else result.origin
    return result


@library(elementwise=True)
def astype(
    x: ArrayLike,
    dtype: Any,
    /,
    *,
    order: str = "K",
    copy: bool = True,
    casting: str = "unsafe",
    device: Any = None,
) -> Tensor:
    """Convert to `dtype`. Floats are truncated to integers, and integers wrap.

    "bfloat8_b" and "bfloat4_b" round each 16 values of a row as a block, and give bfloat16.
    """
    if blocks := block_float(dtype):
        from tdsl.lang.numpy.block_floats import in_blocks

        return in_blocks(as_tensor(x), blocks)
    if selection := selection_of(x):
        return selection.like(astype(selection.values, dtype, casting=casting))
    x, dtype = as_tensor(x), as_dtype(dtype)
    require_castable(x.element, dtype, casting)
    return _in_order(fresh(x) if copy and x.element is dtype else cast(x, dtype), order, x)


@library(listed=False)  # np.place is another function
def place(
    x: ArrayLike,
    /,
    *,
    layout: str | None = None,
    memory: Memory | None = None,
    split: int | None = None,
) -> Tensor:
    """A copy of `x`, which a modeled device keeps in this layout and memory.

    Either of those ends a kernel. On a mesh, each chip has an equal share of the axis `split`.
    """
    x, node = as_tensor(x), as_tensor(x).node
    blocks = node.home.blocks if isinstance(node, Cut) and node.home else None
    layout = "tile" if layout is None and (blocks or memory or split is None) else layout
    TensorSpec((), blocks or "float32", "tile" if layout is None else layout, memory)  # it checks
    split = None if split is None else normalize_axis(split, x.ndim) - x.ndim
    source = Tensor(node.inputs[0]) if blocks else x
    return primitives.stored_copy(source, Home(layout, memory, blocks, split))


@library("asarray", "asanyarray", elementwise=True)
def asarray(
    a: ArrayLike,
    dtype: Any = None,
    order: str | None = None,
    *,
    copy: bool | None = None,
    device: Any = None,
) -> Tensor:
    """A tensor from an array, a number or nested lists. A tensor is returned as it is."""
    converted = as_tensor(a, None if dtype is None else as_dtype(dtype))
    result = _in_order(fresh(converted) if copy else converted, order, a)
    if copy is False and (converted is not a or (result._reordered and not result._reordered[1]())):
        raise DomainError("copy=False was given, but a copy is needed")
    return result


def _in_order(a: Tensor, order: str | None, given: Any) -> Tensor:
    """A view or a copy, as NumPy's would be. Which it is matters only once something is written."""
    _require_order(order, "C", "K", "A", "F")
    if order not in ("C", "F") or not a.ndim:
        return a
    if a is not given:
        return copy(a, order)
    x = transpose(a) if order == "F" else a
    is_shared = partial(layout.is_contiguous, x)
    x = primitives.view(
        x, "contiguous", x.extents, lambda *at: at, inverse=fresh, is_shared=is_shared
    )
    result = transpose(x) if order == "F" else x
    result._reordered = a, is_shared
    return result


@library(elementwise=True)
def array(
    object: ArrayLike,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    ndmin: int = 0,
) -> Tensor:
    """As `asarray`, but a copy, with at least `ndmin` axes."""
    x = asarray(object, dtype, order, copy=copy)
    return with_unit_axes(x, range(ndmin - x.ndim)) if x.ndim < ndmin else x


@library()
def ascontiguousarray(a: ArrayLike, dtype: Any = None) -> Tensor:
    """`a` in row-major order, with at least one axis. It is a copy only where NumPy's is."""
    return asarray(atleast_1d(asarray(a, dtype)), order="C")


@library("view")
def reinterpret(a: ArrayLike, dtype: Any = None) -> Tensor:
    """`a.view(dtype)`: the same bits as another dtype of the same size, or as complex pairs."""
    a = as_tensor(a)
    dtype = a.element if dtype is None else as_dtype(dtype)
    if dtype is a.element:
        return permuted(a, range(a.ndim))
    if a.ndim and a.element.part is dtype.part:
        return _view_of_pairs(a, dtype)
    is_plain = all(each.kind in "iuf" for each in (dtype, a.element))
    if dtype.bytes != a.itemsize or not is_plain:
        raise DTypeError(f"a view of {a.dtype} as {dtype.numpy} is not supported; use astype")
    link = View(a, "bitcast", axes_of(a.extents), derive=lambda x: primitives.bitcast(x, dtype))
    reason = "it is a view with another dtype; copy() it first"
    return Tensor(primitives.bitcast(a, dtype).node, link, reason)


def _view_of_pairs(a: Tensor, dtype: DType) -> Tensor:
    """Between complex numbers and floats, twice as many along the last axis."""

    def joined(x: Tensor) -> Tensor:
        return primitives.from_parts(x[..., 0::2], x[..., 1::2])

    def apart(z: Tensor) -> Tensor:
        pairs = FUNCTIONS["stack"](primitives.parts(z), -1)
        return reshaped(pairs, (*z.extents[:-1], extent(z.extents[-1] * 2)))

    if dtype.is_complex and not decide((a.extents[-1] % 2).equals(0)):
        raise ShapeError(f"the last axis of shape {describe(a.extents)} does not divide into pairs")
    derive, inverse = (joined, apart) if dtype.is_complex else (apart, joined)
    node = derive(a).node
    *others, last = axes_of(node.shape)
    indices = (*others, last * 2 if dtype.is_complex else last // 2)
    return Tensor(node, View(a, "pairs", indices, inverse, derive=derive))


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    undo = sorted(range(x.ndim), key=order.__getitem__)
    return primitives.view(
        x,
        "transpose",
        tuple(x.extents[axis] for axis in order),
        lambda *positions: [positions[axis] for axis in undo],
        inverse=lambda value: permuted(value, undo),
    )


@library("transpose", "permute_dims")
def transpose(a: ArrayLike, axes: Sequence[int] | None = None) -> Tensor:
    """The axes in the order given, or reversed."""
    a = as_tensor(a)
    order = range(a.ndim)[::-1] if axes is None else normalize_axes(axes, a.ndim)
    if len(order) != a.ndim:
        raise ShapeError(f"axes {order} do not match the shape {describe(a.extents)}")
    return permuted(a, order)


@library()
def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> Tensor:
    """Exchange two axes."""
    a = as_tensor(a)
    order = list(range(a.ndim))
    first, second = normalize_axis(axis1, a.ndim), normalize_axis(axis2, a.ndim)
    order[first], order[second] = second, first
    return permuted(a, order)


@library("matrix_transpose", "linalg.matrix_transpose")
def matrix_transpose(x: ArrayLike, /) -> Tensor:
    """Exchange the last two axes."""
    return swapaxes(x, -1, -2)


@library()
def moveaxis(a: ArrayLike, source: Any, destination: Any) -> Tensor:
    """Move axes to new places; the others keep their order."""
    a = as_tensor(a)
    sources, places = normalize_axes(source, a.ndim), normalize_axes(destination, a.ndim)
    if len(sources) != len(places):
        raise ShapeError(f"there are {len(sources)} sources for {len(places)} destinations")
    order = [axis for axis in range(a.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return permuted(a, order)


def _leading_groups(old: Shape, new: Shape, left: list[int], right: list[int]) -> Iterator[Group]:
    """Remove and yield the shortest runs of axes that have equal sizes whatever the symbols are."""
    while left and right:
        sizes = {count(integer(new[k]) for k in right[:n]): n for n in range(1, len(right) + 1)}
        for n in range(1, len(left) + 1):
            if m := sizes.get(count(integer(old[k]) for k in left[:n])):
                yield sorted(left[:n]), sorted(right[:m])
                del left[:n], right[:m]
                break
        else:
            return


def _groups(old: Shape, new: Shape) -> list[Group] | None:
    """How axes merge and split, or None if the sizes differ. Axes of extent 1 are in no group."""
    left, right = ([k for k, n in enumerate(shape) if n is not ONE] for shape in (old, new))
    groups = list(_leading_groups(old, new, left, right))
    left, right = left[::-1], right[::-1]
    groups += _leading_groups(old, new, left, right)
    if not equate(count(old[k] for k in left), count(new[k] for k in right)):
        return None
    groups += _leading_groups(old, new, left, right)
    return [*groups, (sorted(left), sorted(right))]


def reshaped(x: Tensor, shape: Shape, *, needs_contiguous: bool = False) -> Tensor:
    old, is_empty = x.extents, ZERO in x.extents
    groups = [] if is_empty else _groups(old, shape)
    if groups is None or is_empty != (ZERO in shape):
        raise ShapeError(f"cannot reshape {describe(old)} into {describe(shape)}: the sizes differ")
    shape = tuple(map(integer, shape))

    def indices(*positions: Expr) -> list[Expr]:
        result = [ZERO] * len(old)
        for sources, targets in groups:
            flat = flat_position([positions[k] for k in targets], [shape[k] for k in targets])
            for axis in reversed(sources[1:]):
                flat, result[axis] = index.divide(flat, integer(old[axis]))
            if sources:
                result[sources[0]] = flat
        return result

    def is_shared() -> bool | None:
        if needs_contiguous:
            return layout.is_contiguous(x)
        return is_empty or layout.can_reshape(x, shape)

    return primitives.view(
        x,
        "reshape",
        shape,
        indices,
        inverse=lambda value: reshaped(value, old),
        is_shared=is_shared,
    )


def _missing_extent(old: Shape, known: list[Expr]) -> Expr:
    remaining = list(map(integer, old))
    divisors = []
    for length in known:
        if length in remaining:
            remaining.remove(length)
        else:
            divisors.append(length)
    total, divisor = count(remaining), count(divisors)
    if ZERO in known or not decide((total % divisor).equals(0)):
        raise ShapeError(f"cannot reshape {describe(old)} into {describe(known)} and one more axis")
    return extent(total // divisor)


@library()
def reshape(a: ArrayLike, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape, where one extent may be -1."""
    _require_order(order, "C", "F")
    a, lengths = as_tensor(a), [integer(each) for each in as_sequence(shape)]
    if order == "F":
        return transpose(reshape(transpose(a), lengths[::-1], copy=copy))
    unknown = [k for k, length in enumerate(lengths) if decide(length < 0)]
    if len(unknown) > 1:
        raise ShapeError(f"only one extent may be -1 in {describe(lengths)}")
    extents = [extent(length) for k, length in enumerate(lengths) if k not in unknown]
    if unknown:
        extents.insert(unknown[0], _missing_extent(a.extents, extents))
    result = reshaped(a, tuple(extents))
    if copy is False and not result.settle():
        raise DomainError("copy=False was given, but a copy may be needed")
    return result.copy() if copy else result


@library()
def ravel(a: ArrayLike, order: str = "C") -> Tensor:
    """The elements along one axis."""
    _require_order(order, "C", "F")
    a = transpose(a) if order == "F" else as_tensor(a)
    return reshaped(a, (count(a.extents),), needs_contiguous=True)


def with_unit_axes(x: Tensor, axes: Sequence[int]) -> Tensor:
    """A view with new axes of extent 1 at these places of the result."""
    rank, extents = x.ndim + len(axes), iter(x.extents)
    return primitives.view(
        x,
        "reshape",
        tuple(ONE if k in axes else next(extents) for k in range(rank)),
        lambda *positions: [position for k, position in enumerate(positions) if k not in axes],
        inverse=lambda value: squeeze(value, tuple(axes)),
    )


@library()
def expand_dims(a: ArrayLike, axis: Any = 0) -> Tensor:
    """Add axes of extent 1."""
    a, axes = as_tensor(a), as_sequence(axis)
    return with_unit_axes(a, normalize_axes(axes, a.ndim + len(axes)))


@library()
def squeeze(a: ArrayLike, axis: Any = None) -> Tensor:
    """Remove the given axes of extent 1, or all of them."""
    a = as_tensor(a)
    units = [k for k, length in enumerate(a.extents) if length is ONE]
    axes = units if axis is None else normalize_axes(axis, a.ndim)
    if not set(axes) <= set(units):
        raise ShapeError(f"axes {axes} of shape {describe(a.extents)} do not all have extent 1")
    kept = tuple(length for k, length in enumerate(a.extents) if k not in axes)
    return reshaped(a, kept) if axes else a


def _at_least(arrays: Sequence[ArrayLike], new_axes: Sequence[Sequence[int]]) -> Any:
    tensors = map(as_tensor, arrays)
    results = [
        with_unit_axes(x, new_axes[x.ndim]) if x.ndim < len(new_axes) else x for x in tensors
    ]
    return results[0] if len(results) == 1 else tuple(results)


@library()
def atleast_1d(*arrays: ArrayLike) -> Any:
    """Each array with at least one axis."""
    return _at_least(arrays, [(0,)])


@library()
def atleast_2d(*arrays: ArrayLike) -> Any:
    """Each array with at least two axes."""
    return _at_least(arrays, [(0, 1), (0,)])


@library()
def atleast_3d(*arrays: ArrayLike) -> Any:
    """Each array with at least three axes."""
    return _at_least(arrays, [(0, 1, 2), (0, 2), (2,)])


@library()
def broadcast_to(array: ArrayLike, shape: Any) -> Tensor:
    """A read-only view with this shape."""
    return primitives.broadcast(as_tensor(array), as_shape(shape))


@library()
def broadcast_arrays(*arrays: ArrayLike) -> tuple[Tensor, ...]:
    """The arrays in one shape. Those that are stretched are read-only views."""
    tensors = [as_tensor(each) for each in arrays]
    shape = shapes.broadcast_shapes(*[each.extents for each in tensors])
    return tuple(x if x.extents == shape else primitives.broadcast(x, shape) for x in tensors)

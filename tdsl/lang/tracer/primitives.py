"""Making tensors: from Python and NumPy values, and one builder for each node of the graph."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tdsl.ir.dtypes import (
    BOOL,
    COMPLEX64,
    COMPLEX128,
    FLOAT32,
    FROM_NUMPY,
    INDEX,
    INT64,
    UINT64,
    DType,
    complex_of,
    numpy_dtype,
)
from tdsl.ir.errors import DTypeError, ShapeError
from tdsl.ir.expr import algebra
from tdsl.ir.expr.expression import ONE, TRUE, ZERO, Expr, constant, wrap
from tdsl.ir.expr.scalar_ops import ScalarFunction
from tdsl.ir.graph.nodes import Constant, Cut, Iota, Map, Node, Reduce, Reindex, Shape, axes_of
from tdsl.ir.specs import Home
from tdsl.lang.tracer import arithmetic, dynamic, nested
from tdsl.lang.tracer.context import (
    UNKNOWN_NUMBER,
    RangeError,
    UnsupportedDType,
    current,
    emit,
    needs_value,
    user_source,
)
from tdsl.lang.tracer.foreign import check_labels, require_plain
from tdsl.lang.tracer.library import FUNCTIONS
from tdsl.lang.tracer.shapes import broadcast_shapes, broadcasts_to, describe, integer, stretch
from tdsl.lang.tracer.symbolic import (
    Symbolic,
    SymbolicComplex,
    as_float,
    concrete,
    fits,
    is_dynamic,
    is_number,
    number,
    unwrapped,
)
from tdsl.lang.tracer.tensor import Tensor, View

ArrayLike: TypeAlias = Any  # a tensor, an array, a number, or nested lists of them
Positions: TypeAlias = Callable[..., Sequence[Expr]]

CAPTURED = "it is a read-only array, or one that tdsl cannot write to; copy it with np.array"


def as_dtype(dtype: Any) -> DType:
    """Anything that `np.dtype` accepts."""
    if isinstance(dtype, DType):
        return dtype
    try:
        described = numpy_dtype(dtype)
    except TypeError as error:
        raise DTypeError(str(error)) from None
    found = FROM_NUMPY.get(described if described.isnative else described.newbyteorder("="))
    if found is None:
        raise UnsupportedDType(
            f"dtype {described} is not supported; use bool, an integer, a float or a complex type"
        )
    return found


def arithmetic_dtype(dtype: DType) -> DType:
    """16-bit floats are stored, but computed in float32."""
    return FLOAT32 if dtype.is_float and dtype.bytes == 2 else dtype


def default_dtype(value: Any) -> DType:
    """The dtype that a Python number has on its own."""
    if isinstance(value, bool):
        return BOOL
    if isinstance(value, float):
        return current().default_float
    if isinstance(value, complex):
        return COMPLEX64 if current().promotion == "torch" else COMPLEX128
    return UINT64 if type(value) is int and value > INT64.highest else INT64


def literal(value: Any, dtype: DType) -> Expr:
    """A Python number, symbolic or not, as an expression of `dtype`."""
    if dtype.is_complex or (dtype is BOOL and isinstance(value, complex)):
        return constant(concrete(value), dtype)
    if isinstance(value, complex):
        raise DTypeError(f"a Python complex cannot become {dtype.numpy}; take its real part")
    if dtype.is_float:
        return algebra.cast(as_float(value), dtype)
    if dtype is BOOL:
        return arithmetic.as_truth(unwrapped(value))
    if isinstance(value, bool):
        return algebra.cast(wrap(unwrapped(value), BOOL), dtype)
    if isinstance(value, float):
        value = value.__trunc__()
    if current().promotion == "numpy" and is_dynamic(value):
        if dtype is not INT64 and not dynamic.lies_within(value.expr, dtype.lowest, dtype.highest):
            within = unwrapped((value >= dtype.lowest) & (value <= dtype.highest))
            message = f"a Python integer is out of bounds for {dtype.numpy}"
            dynamic.require(wrap(within, BOOL), RangeError, message)
    elif current().promotion == "numpy" and not fits(value, dtype.lowest, dtype.highest):
        shown = current().sizes.hint(value.expr) if isinstance(value, Symbolic) else value
        raise RangeError(
            f"Python integer {shown} is out of bounds for {dtype.numpy}; "
            "widen the array with astype first"
        )
    return algebra.cast(value.expr, dtype) if isinstance(value, Symbolic) else wrap(value, dtype)


def as_tensor(value: ArrayLike, dtype: DType | None = None) -> Tensor:
    """A tensor is returned as it is, unless it has to be cast."""
    if isinstance(value, Tensor):
        tensor = value
    elif is_number(value):
        element = dtype or default_dtype(value)
        if not element.is_complex:
            return iota((), lambda: literal(value, element))
        pair = (value.real, value.imag) if isinstance(value, complex) else (value, 0)
        return from_parts(*[as_tensor(each, element.part) for each in pair])
    elif isinstance(value, list | tuple | range):
        return _from_sequence(value, dtype)
    else:
        require_plain(value, "an operand")
        check_labels("an op", {"an operand": value})
        tensor = capture(np.asarray(value))
    return tensor if dtype is None else cast(tensor, dtype)


def _from_sequence(items: Any, dtype: DType | None) -> Tensor:
    if any(isinstance(leaf, Tensor | Symbolic) for leaf in nested.leaves(items)):
        stacked: Tensor = FUNCTIONS["stack"]([as_tensor(item, dtype) for item in items])
        return stacked
    try:
        return Tensor(capture(np.array(items, dtype.numpy if dtype else None)).node)
    except ValueError as error:
        raise ShapeError(str(error)) from None


def capture(array: np.ndarray[Any, Any]) -> Tensor:
    dtype, shape = as_dtype(array.dtype), tuple(map(constant, array.shape))
    if dtype.is_complex:
        joined = from_parts(capture(array.real), capture(array.imag))
        return Tensor(joined.node, read_only=CAPTURED if shape else None)
    if array.size <= 1:
        value = constant(array.item() if array.size else 0, dtype)
        return Tensor(iota(shape, lambda *_: value).node, read_only=CAPTURED if shape else None)
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    kept = [axis for axis in order if array.strides[axis] and array.shape[axis] > 1]
    if kept != [axis for axis in range(array.ndim) if array.shape[axis] > 1]:
        # A broadcast or a transposed view is kept as it lies, and not written out.
        picked = tuple(slice(None if axis in kept else 1) for axis in range(array.ndim))
        stored = capture(array[picked].transpose(order))
        node = reindex(
            stored, "captured", shape, lambda *at: [at[k] if k in kept else ZERO for k in order]
        ).node
        return Tensor(node, read_only=CAPTURED)
    values = np.require(array, dtype.numpy, ["C", "A"])
    bits, owner = values.reshape(-1).view(f"u{dtype.bytes}"), getattr(array, "base", None)
    may_change = array.flags.writeable or (isinstance(owner, np.ndarray) and owner.flags.writeable)
    if may_change and (bits[:64] == bits[0]).all() and (bits == bits[0]).all():
        return Tensor(
            iota(shape, lambda *_: constant(values.flat[0], dtype)).node, read_only=CAPTURED
        )
    constants, key = current().constants, (array.ctypes.data, array.shape, array.strides, dtype)
    found = constants.get(key)
    if found is None or not (
        found.array.ctypes.data == values.ctypes.data
        or np.array_equal(found.array.reshape(-1).view(bits.dtype), bits)
    ):
        # A snapshot, so that later changes to the array cannot reach half of a program.
        values = values.copy() if values is array and may_change else values
        found = constants[key] = emit(Constant, shape=shape, dtype=dtype, array=values)
    return Tensor(found, read_only=CAPTURED)


def iota(shape: Shape, value: Callable[..., Expr]) -> Tensor:
    """The tensor whose elements are `value(*positions)`. An index becomes an int64."""
    expr = value(*axes_of(shape))
    if expr.is_dynamic:
        return Tensor(dynamic.materialize(expr, shape))
    expr = algebra.cast(expr, INT64) if expr.dtype is INDEX else expr
    return Tensor(emit(Iota, shape=shape, dtype=expr.dtype, value=expr))


def apply(
    op: str | ScalarFunction, inputs: Sequence[Tensor], compute: Sequence[DType], dtype: DType
) -> Tensor:
    """A scalar operation on inputs that broadcast, each read as its `compute` dtype."""
    shape = broadcast_shapes(*[each.extents for each in inputs])
    nodes = tuple([conformed(each, shape).node for each in inputs])
    return Tensor(emit(Map, shape=shape, dtype=dtype, inputs=nodes, op=op, compute=tuple(compute)))


def conformed(x: Tensor, shape: Shape) -> Tensor:
    """An operand with the very extents of a shape that it broadcasts to, where one is dynamic."""
    pairs = list(zip(x.extents, shape[len(shape) - x.ndim :], strict=True))
    if all(n is m or n is ONE or not (integer(n) - integer(m)).is_dynamic for n, m in pairs):
        return x
    own = tuple(ONE if n is ONE else m for n, m in pairs)
    return reindex(
        x, "broadcast", own, lambda *at: [stretch(*p, i) for p, i in zip(pairs, at, strict=True)]
    )


def cast(x: Tensor, dtype: DType) -> Tensor:
    if x.element is dtype:
        return x
    if x.element.is_complex and dtype.kind in "iuf":
        message = "Casting complex values to real discards the imaginary part"
        place = user_source()
        warnings.warn_explicit(message, np.exceptions.ComplexWarning, place.file, place.line)
    return apply("cast", [x], [x.element], dtype)


def from_parts(real: Tensor, imaginary: Tensor) -> Tensor:
    """A complex tensor from two of one float dtype, which broadcast."""
    shape = broadcast_shapes(real.extents, imaginary.extents)
    pair = [x if x.extents == shape else broadcast(x, shape) for x in (real, imaginary)]
    return apply("complex", pair, [real.element] * 2, complex_of(real.element))


def parts(z: Tensor) -> tuple[Tensor, Tensor]:
    """The real and the imaginary part of a complex tensor, as they are now."""
    node = z.node
    if isinstance(node, Map) and node.op == "complex":
        return Tensor(node.inputs[0]), Tensor(node.inputs[1])
    real, imaginary = (apply(op, [z], [z.element], z.element.part) for op in ("real", "imag"))
    return real, imaginary


def bilinear(product: Callable[[Tensor, Tensor], Tensor], left: Tensor, right: Tensor) -> Tensor:
    """A sum of products of tensors that are not both real, from those of their parts."""
    if not left.element.is_complex:
        return from_parts(*[product(left, each) for each in parts(right)])
    if not right.element.is_complex:
        return from_parts(*[product(each, right) for each in parts(left)])
    (a, b), (c, d) = parts(left), parts(right)
    return from_parts(product(a, c) - product(b, d), product(a, d) + product(b, c))


def bitcast(x: Tensor, dtype: DType) -> Tensor:
    return apply("bitcast", [x], [x.element], dtype)


def fresh(x: Tensor) -> Tensor:
    """The same values in a tensor of their own."""
    return Tensor(x.node)


def stored_copy(x: Tensor, home: Home | None) -> Tensor:
    shape = x.node.shape
    fields: Any = {"name": "place", "indices": axes_of(shape), "home": home}
    return Tensor(emit(Cut, shape=shape, dtype=x.element, inputs=(x.node,), **fields))


def with_derivative(
    name: str, function: Callable[..., Any], /, *operands: Any, **details: Any
) -> Any:
    """A call of `function`, differentiated by the rule `name` of `lang/transforms/rules.py`."""
    derive = current().derive
    return derive(name, function, operands, details) if derive else function(*operands, **details)


def without_derivative(x: Tensor) -> Tensor:
    """The same values, which the differentiations that are under way take for constants."""
    builder = current().builder
    return Tensor(builder.stopped(x.node) if builder else x.node)


def reindex(
    x: Tensor,
    name: str,
    shape: Shape,
    indices: Positions,
    *,
    mask: Callable[..., Expr] = lambda *_: TRUE,
    fill: Expr | None = None,
    index_tensors: Sequence[Tensor] = (),
    is_spare: bool = False,
) -> Tensor:
    """A new tensor of `x[indices(*positions)] if mask(*positions) else fill`."""
    axes = axes_of(shape)
    if fill is not None and not dynamic.is_index_arithmetic(fill):
        raise needs_value(fill, UNKNOWN_NUMBER)
    node = emit(
        Reindex,
        shape=shape,
        dtype=x.element,
        inputs=(x.node, *[each.node for each in index_tensors]),
        name=name,
        indices=tuple(map(wrap, indices(*axes))),
        mask=mask(*axes),
        fill=fill,
        is_spare=is_spare,
    )
    return Tensor(node)


def view(
    x: Tensor,
    name: str,
    shape: Shape,
    indices: Positions,
    *,
    writable: bool = True,
    inverse: Callable[[Tensor], Tensor] | None = None,
    is_shared: Callable[[], bool | None] | None = None,
) -> Tensor:
    """As `reindex`, but the result shares its elements with `x`."""
    node = reindex(x, name, shape, indices).node
    assert isinstance(node, Reindex)
    reason = None if writable else f"it is a {name} view, as in NumPy; copy() it first"
    return Tensor(node, View(x, name, node.indices, inverse, is_shared), reason)


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    """A read-only view with exactly this shape."""
    if not broadcasts_to(x.extents, shape):
        raise ShapeError(f"cannot broadcast shape {describe(x.extents)} to {describe(shape)}")

    def indices(*positions: Expr) -> list[Expr]:
        first = len(shape) - x.ndim
        return list(map(stretch, x.extents, shape[first:], positions[first:]))

    return view(x, "broadcast", shape, indices, writable=False)


def reduce(
    combiner: str,
    inputs: Sequence[Tensor],
    axes: Sequence[int],
    compute: DType,
    dtype: DType,
    is_product: bool = False,
) -> Tensor:
    """Combine along `axes`, which leave the shape."""
    if not axes:
        return fresh(cast(inputs[-1], dtype))
    node = emit(
        Reduce,
        shape=tuple(n for k, n in enumerate(inputs[0].extents) if k not in axes),
        dtype=dtype,
        inputs=tuple(each.node for each in inputs),
        combiner=combiner,
        axes=tuple(sorted(axes)),
        compute=compute,
        is_product=is_product,
    )
    return Tensor(node)


def as_number(x: Tensor) -> Any:
    """The one element of a tensor as a Python number, which is dynamic if it comes from data."""
    if (value := known_value(x)) is not None:
        return value.item()
    if (read := current().read_contents) and (value := read(x)) is not None:
        return value.item()
    if x.element.is_complex:
        return SymbolicComplex(*map(as_number, parts(x)))
    if x.extents:
        x = reindex(x, "element", (), lambda: [ZERO] * x.ndim)
    node = x.node
    is_cast = isinstance(node, Iota) and node.dtype is INT64 and node.value.op == "cast"
    if is_cast and (position := vars(node)["value"].args[0]).dtype is INDEX:
        return number(position)
    return number(dynamic.from_node(node))


def known_value(x: Tensor) -> Any:
    """The NumPy scalar in a tensor made from Python numbers alone, such as `np.ceil(n / 2)`."""
    values: dict[Node, Expr] = {}
    pending = [x.node]
    while pending:
        node = pending[-1]
        if node.shape or node.dtype.is_complex or not isinstance(node, Iota | Map):
            return None
        if missing := [each for each in node.inputs if each not in values]:
            pending += missing
        elif isinstance(node, Iota):
            if node.value.is_dynamic:
                return None
            values[pending.pop()] = node.value
        elif isinstance(node.op, str) and node.op != "bitcast":
            args = list(map(algebra.cast, [values[each] for each in node.inputs], node.compute))
            result = args[0] if node.op == "cast" else algebra.apply(node.op, *args)
            values[pending.pop()] = algebra.cast(result, node.dtype)
        else:
            return None
    expr, sizes = values[x.node], current().sizes
    hints = {name: concrete(Symbolic(name)) for name in list(sizes.hints) if name in expr.free}
    return x.dtype.type(algebra.evaluate(expr, hints))

"""`x[mask]`, whose shape depends on data.

It is a tensor like any other, gathered at the positions of the mask. But elementwise functions,
reductions and assignment through the same mask work on the elements where they lie, beside the
mask, and if nothing else uses the tensor then it is never gathered.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tdsl.ir.dtypes import INT64, UINT8
from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import ceil_divide
from tdsl.ir.expr.expression import ONE, ZERO, Expr, constant
from tdsl.ir.graph.nodes import (
    Argument,
    Carried,
    Constant,
    Node,
    Scan,
    Scatter,
    Shape,
    Stack,
    axes_of,
    operand,
)
from tdsl.ir.records import record
from tdsl.lang.tracer import dynamic
from tdsl.lang.tracer.context import current, decide, emit
from tdsl.lang.tracer.primitives import (
    broadcast,
    capture,
    cast,
    fresh,
    iota,
    reduce,
    reindex,
    stored_copy,
)
from tdsl.lang.tracer.shapes import count, extent
from tdsl.lang.tracer.symbolic import is_number
from tdsl.lang.tracer.tensor import Tensor

_GROUP = 8
_LONG_ROW, _MANY_ELEMENTS = 32, 1 << 17


def unravelled(flat: Expr, shape: Shape) -> list[Expr]:
    """The position of an element, from its row-major number."""
    positions = []
    for length in shape[:0:-1]:
        flat, position = index.divide(flat, length)
        positions.append(position)
    return [flat, *positions[::-1]][: len(shape)]


def data_extent(total: Tensor, most: Expr | None = None) -> Expr:
    """A 0-d tensor that is known not to be negative, as the length of an axis."""
    return dynamic.from_node(total.node, (0, dynamic.FARTHEST), None if most is None else most + 1)


def true_positions(mask: Tensor) -> Tensor:
    """The row-major numbers of the true elements."""
    scope, key = current().scope, ("true positions", mask.node)
    if (known := scope.recall(key)) is not None:
        return Tensor(known)
    if ZERO in mask.extents:
        return iota((ZERO,), lambda _: ZERO)
    shape = (count(mask.extents),)
    flags = cast(reindex(mask, "reshape", shape, lambda i: unravelled(i, mask.extents)), INT64)
    total = data_extent(reduce("sum", [flags], [0], INT64, INT64), shape[0])
    spread = _compacted(mask, total)
    positions = reindex(spread, "slice", (total,), lambda i: [i])
    scope.known[key] = positions.node
    return positions


def _compacted(mask: Tensor, total: Expr) -> Tensor:
    """The `total` positions, and a few spare places.

    The bits of a group of elements pick a row of a table, which lists those that are set. Whole
    rows are written in order, each over the unused end of the one before, so there is no branch.
    """
    size, width = count(mask.extents), constant(_GROUP)
    shape = (extent(ceil_divide(size, width)), width)
    flat = reindex(
        cast(mask, UINT8),
        "reshape",
        (shape[0] * width,),
        lambda i: unravelled(i, mask.extents),
        mask=lambda i: i < size,
        fill=constant(0, UINT8),
    )
    flat = stored_copy(flat, None)  # or the mask would be computed with a stride
    flags = [
        reindex(flat, "slice", shape[:1], lambda g, k=k: [g * width + k]) for k in range(_GROUP)
    ]
    bits = functools.reduce(lambda high, low: high + high + low, flags[::-1])
    bits = cast(stored_copy(bits, None), INT64)
    counts = bits - (bits >> 1 & 0x55)
    counts = (counts & 0x33) + (counts >> 2 & 0x33)
    counts = counts + (counts >> 4) & 0x0F
    fields: dict[str, Any] = {"dtype": INT64, "inputs": (counts.node,)}
    ends = Tensor(emit(Scan, shape=shape[:1], combiner="sum", axis=0, compute=INT64, **fields))
    table, keys = capture(_set_bits()), [bits[:, None]]
    rows = reindex(table, "gather", shape, lambda _, k: (operand(0), k), index_tensors=keys)
    values, starts = rows + iota(shape, lambda g, _: g * width), (ends - counts)[:, None]
    inputs = iota((total + width,), lambda _: ZERO), values, broadcast(starts, shape)
    fields["inputs"], place = tuple(x.node for x in inputs), operand(0) + axes_of(shape)[1]
    return Tensor(emit(Scatter, shape=inputs[0].extents, indices=(place,), **fields))


@functools.cache
def _set_bits() -> Any:
    is_clear = ~np.arange(1 << _GROUP)[:, None] >> np.arange(_GROUP) & 1
    return is_clear.argsort(kind="stable").astype(np.uint8)


@record(eq=False)
class Selection:
    """The elements of `values` where `mask` holds. The mask covers `axes`, and broadcasts."""

    values: Tensor
    mask: Tensor
    axes: range
    positions: Tensor  # those of the mask

    def like(self, values: Tensor) -> Tensor:
        """The same selection from other values."""
        start, stop, shape = self.axes.start, self.axes.stop, values.extents
        after = len(shape) - stop
        shaped = (*self.positions.extents, *[ONE] * after)
        gathered = reindex(
            values,
            "gather",
            (*shape[:start], *self.positions.extents, *shape[stop:]),
            lambda *at: (*at[:start], *unravelled(operand(0), shape[start:stop]), *at[start + 1 :]),
            index_tensors=[reindex(self.positions, "reshape", shaped, lambda i, *_: [i])],
        )
        if ZERO not in shape:
            own = Selection(fresh(values), self.mask, self.axes, self.positions)
            current().scope.known["selection", gathered.node] = own
            current().has_selections = True
        return gathered

    def is_better_gathered(self) -> bool:
        """Whether each element of the mask stands for so many that its positions cost little."""
        shape, axes = self.values.extents, self.axes
        others = count([length for axis, length in enumerate(shape) if axis not in axes])
        if not current().is_on_host() or current().scope.is_in_region or count(shape).is_dynamic:
            return False
        return decide((others >= _LONG_ROW) & (count(shape) >= _MANY_ELEMENTS))

    def align(self, value: Any) -> Any:
        """An operand that meets it, as one that broadcasts against `values`; or else None."""
        if (other := selection_of(value)) is not None:
            is_alike = (other.axes, other.values.ndim) == (self.axes, self.values.ndim)
            return (
                other.values if is_alike and _same_value(other.mask.node, self.mask.node) else None
            )
        return (
            value if is_number(value) or value.ndim <= self.values.ndim - self.axes.stop else None
        )


def selection_of(value: Any) -> Selection | None:
    trace = current()
    if not (trace.has_selections and isinstance(value, Tensor)):
        return None
    found: Selection | None = trace.scope.recall(("selection", value.node))
    return found


def in_place(operands: Sequence[Any]) -> tuple[Selection, list[Any]] | None:
    """If the operands are selections by one mask, or the same for all its elements: as they lie."""
    selection = next(filter(None, map(selection_of, operands)), None)
    aligned = [selection.align(each) for each in operands] if selection else []
    return (selection, aligned) if selection and all(x is not None for x in aligned) else None


def _same_value(first: Node, second: Node) -> bool:
    """Whether two nodes are the same computation, as the masks in `x[x < 0] = -x[x < 0]` are."""
    pending, seen = [(first, second)], set()
    while pending:
        left, right = pair = pending.pop()
        if left is right or pair in seen:
            continue
        seen.add(pair)
        if isinstance(left, Argument | Constant | Carried | Stack):
            return False
        if _attributes(left) != _attributes(right):
            return False
        pending += zip(left.inputs, right.inputs, strict=True)
    return True


def _attributes(node: Node) -> tuple[Any, ...]:
    fields = vars(node) | {"source": None, "inputs": len(node.inputs)}
    return type(node), *fields.values()

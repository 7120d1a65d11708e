"""Applying a function of tensors to each example of a batch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from tdsl.ir.errors import ShapeError, TraceError
from tdsl.ir.graph.nodes import Node
from tdsl.lang.numpy.views import moveaxis
from tdsl.lang.numpy.writing import assign
from tdsl.lang.tracer.context import current
from tdsl.lang.tracer.primitives import as_tensor
from tdsl.lang.tracer.shapes import equate, hint
from tdsl.lang.tracer.tensor import Tensor
from tdsl.lang.transforms.calls import (
    builder,
    call,
    nodes_in,
    require_no_writes,
)
from tdsl.lang.transforms.trees import (
    leaves_for,
    map_under,
    with_arrays,
)
from tdsl.passes.transforms.batching import map_over


def vmap(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    in_axes: Any,
    out_axes: Any,
) -> Any:
    own, trace = builder(), current()
    if isinstance(in_axes, tuple | list) and len(in_axes) != len(args):
        raise ShapeError(f"vmap: in_axes has {len(in_axes)} items for {len(args)} arguments")
    given = (tuple(args), kwargs)
    batches: list[Tensor] = []

    def note(axis: Any, array: Any) -> None:
        batches.append(_batch_first(array, axis))

    map_under(note, (in_axes, 0), given, "vmap: in_axes")
    if not batches:
        raise ShapeError("vmap: in_axes maps no argument")
    size, *others = (each.extents[0] for each in batches)
    for other in others:
        if not equate(size, other):
            raise ShapeError(
                f"vmap: the mapped axes differ in length: {hint(size)} and {hint(other)}"
            )
    result: Any = None
    written: list[Tensor] = []

    def example(*rows: Node) -> list[Node]:
        nonlocal result
        tensors = list(map(Tensor, rows))
        slices = iter(tensors)
        inner, keywords = map_under(lambda *_: next(slices), (in_axes, 0), given, "")
        result = call(function, *inner, **keywords)
        outputs = nodes_in(result, "vmap: the result")
        for batch, tensor, row in zip(batches, tensors, rows, strict=True):
            if tensor.node is not row:
                written.append(batch)
                outputs.append(tensor.node)
        require_no_writes("vmap: the function updates an array that all slices share")
        return outputs

    stacked = [each.node for each in batches]
    region = own.region(example, [own.full(own.shape(x)[1:], x.dtype) for x in stacked])
    places = list(leaves_for(out_axes, result, "vmap: out_axes"))
    shared = [k for k, axis in enumerate(places) if axis is None]
    found = iter(map_over(own, region, stacked, trace.sizes.resolve(size), shared))
    results = [_placed(Tensor(next(found)), axis) for axis in places]
    for batch in written:
        assign(batch, Tensor(next(found)))
    return with_arrays(result, results)


def _batch_first(leaf: Any, axis: Any) -> Tensor:
    x, axis = as_tensor(leaf), _axis(axis)
    if not -x.ndim <= axis < x.ndim:
        raise ShapeError(
            f"vmap: cannot map axis {axis} of an argument with {x.ndim} axes; give None in in_axes "
            "for one that all examples share"
        )
    return moveaxis(x, axis, 0) if axis else x


def _placed(batch: Tensor, axis: Any) -> Tensor:
    return batch if axis is None else moveaxis(batch, 0, _axis(axis)).copy("C")


def _axis(axis: Any) -> int:
    if not hasattr(axis, "__index__"):
        raise TraceError(f"vmap: an axis must be an integer or None, not {axis!r}")
    return operator.index(axis)

"""Changing a tensor's elements: a write to a view becomes a Scatter on its base."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tdsl.ir.dtypes import BOOL
from tdsl.ir.errors import DTypeError, ShapeError
from tdsl.ir.expr.algebra import substitute_all
from tdsl.ir.expr.expression import ONE, ZERO, Expr
from tdsl.ir.graph.nodes import Scatter, Shape, axes_of
from tdsl.lang.numpy.promotion import operand, require_castable, result_type
from tdsl.lang.tracer.context import emit
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import ArrayLike, apply, as_tensor, broadcast, cast, fresh, reindex
from tdsl.lang.tracer.shapes import broadcasts_to, describe, integer
from tdsl.lang.tracer.tensor import Tensor


def in_base(chain: Sequence[Tensor], indices: Sequence[Expr]) -> tuple[Expr, ...]:
    """A position in the first tensor of a lineage, as a position in the last."""
    for tensor in chain[:-1]:
        assert tensor.link is not None
        pairs = zip(axes_of(tensor.extents), indices, strict=True)
        indices = substitute_all(tensor.link.indices, {a: i for a, i in pairs if a is not ZERO})
    return tuple(indices)


def fitted(value: Tensor, shape: Shape) -> Tensor:
    """`value` with exactly this shape. Surplus leading axes of extent 1 are dropped."""
    surplus = max(value.ndim - len(shape), 0)
    kept = value.extents[surplus:]
    if any(n is not ONE for n in value.extents[:surplus]) or not broadcasts_to(kept, shape):
        raise ShapeError(
            f"a value of shape {describe(value.extents)} does not broadcast to the shape "
            f"{describe(shape)} of its destination"
        )
    if surplus:
        value = reindex(value, "reshape", kept, lambda *i: (ZERO,) * surplus + i)
    return fresh(value if kept == shape else broadcast(value, shape))


def write(
    target: Tensor,
    value: Tensor,
    indices: Sequence[Expr],
    index_tensors: Sequence[Tensor] = (),
    combiner: str | None = None,
) -> None:
    """`target[indices] = value`. The indices are over the axes of `value`, of target's dtype."""
    chain, value = target.lineage_to_write(), fresh(value)
    if ZERO in value.extents:
        return
    # Where a whole tensor is replaced, the value is simply its new node, which keeps fusion.
    replaced = []
    while chain and not combiner and _covers(chain[0], value, indices):
        link = chain[0].link
        if link is not None and link.inverse is None:
            break
        value = fitted(value, chain[0].extents)
        replaced.append((chain.pop(0), value.node))
        if link is not None and link.inverse is not None:
            value = link.inverse(value)
            indices = axes_of(value.extents)
    # A Scatter keeps its dtype, so a view with another one is updated first and then put back.
    retyped = next((k for k, x in enumerate(chain) if x.link and x.link.derive), None)
    if chain:
        chain = chain if retyped is None else chain[: retyped + 1]
        base = chain[-1]
        updated = emit(
            Scatter,
            shape=base.extents,
            dtype=base.element,
            inputs=(base.node, value.node, *[each.node for each in index_tensors]),
            indices=in_base(chain, indices),
            combiner=combiner,
        )
        if retyped is None:
            base.node = updated
        else:
            write(base, Tensor(updated), axes_of(base.extents))
    for tensor, node in reversed(replaced):
        tensor.node = node


def _covers(target: Tensor, value: Tensor, indices: Sequence[Expr]) -> bool:
    same_shape = list(map(integer, target.extents)) == list(map(integer, value.extents))
    return same_shape and tuple(indices) == axes_of(value.extents)


def assign(target: Tensor, value: Tensor, where: ArrayLike = True) -> None:
    """`target[...] = value`, where a mask holds."""
    value = cast(value, target.element)
    if where is not True:
        operands = [as_tensor(where, BOOL), value, target]
        value = apply("where", operands, [each.element for each in operands], target.element)
    value = fitted(value, target.extents)
    write(target, value, axes_of(value.extents))


@library()
def store(out: Any, result: Any, where: ArrayLike = True, casting: str = "same_kind") -> Any:
    """What `out=` does."""
    if isinstance(result, tuple):
        if not isinstance(out, tuple) or len(out) != len(result):
            raise DTypeError(f"out= must be a tuple of {len(result)}, one for each result")
        pairs = zip(out, result, strict=True)
        return tuple(x if to is None else store(to, x, where, casting) for to, x in pairs)
    target = as_tensor(out[0] if isinstance(out, tuple) else out)
    require_castable(result.element, target.element, casting)
    if result.ndim > target.ndim:
        raise ShapeError(
            f"a result of shape {describe(result.extents)} does not fit a destination of shape "
            f"{describe(target.extents)}"
        )
    if not isinstance(out, Tensor | tuple):
        target.read_only = target.read_only or "it is not an array that the op received or made"
    assign(target, result, where)
    return target


@library()
def copyto(dst: ArrayLike, src: ArrayLike, casting: str = "same_kind", where: Any = True) -> None:
    """Copy `src` into `dst`, where a mask holds."""
    source = operand(src)
    if not isinstance(source, Tensor):
        source = as_tensor(source, result_type(as_tensor(dst), source))
    store(dst, fitted(source, as_tensor(dst).extents), where, casting)

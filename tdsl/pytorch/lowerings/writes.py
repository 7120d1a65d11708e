"""Writes through views.

PyTorch spells one as a changed copy of the whole view, which an inverse view or a scatter then puts
back. Writing the change to the base instead touches only the elements concerned.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeGuard

import tdsl
from tdsl import Tensor
from tdsl.ir.expr.algebra import substitute_all
from tdsl.ir.expr.expression import TRUE, ZERO, Expr
from tdsl.ir.graph.nodes import Node, Reindex, Scatter, axes_of
from tdsl.lang.nn.operands import along
from tdsl.lang.numpy.writing import write
from tdsl.lang.tracer.shapes import integer
from tdsl.pytorch.lowerings.table import lowers


def _bases(node: Node, at: Sequence[Expr]) -> Iterator[tuple[Node, tuple[Expr, ...]]]:
    """A node and each that it is a view of, with where its element `at` lies in them."""
    yield node, tuple(at)
    if isinstance(node, Reindex) and node.mask is TRUE and len(node.inputs) == 1:
        positions = {a: i for a, i in zip(axes_of(node.shape), at, strict=True) if a is not ZERO}
        yield from _bases(node.inputs[0], substitute_all(node.indices, positions))


def _same(left: Sequence[Expr], right: Sequence[Expr]) -> bool:
    """Given what the trace knows of its extents."""
    return list(map(integer, left)) == list(map(integer, right))


def _is_write(node: Node) -> TypeGuard[Scatter]:
    return isinstance(node, Scatter) and node.mask is TRUE and ZERO not in node.shape


def _repeat(change: Scatter, target: Tensor, indices: Sequence[Expr]) -> None:
    values, *positions = map(Tensor, change.inputs[1:])
    write(target, values, indices, positions, change.combiner)


def _put_back(x: Tensor, key: tuple[Any, ...], source: Tensor) -> Tensor:
    y, change = x.copy(), source.node
    view, axes = y[(*key, ...)], axes_of(source.extents)
    if _is_write(change) and _same(view.extents, source.extents):
        *_, (root, place) = _bases(change.inputs[0], axes)
        if any(base is root and _same(at, place) for base, at in _bases(view.node, axes)):
            _repeat(change, view, change.indices)
            return y
    view[...] = source
    return y


@lowers("slice_scatter")
def slice_scatter(
    x: Tensor, source: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    return _put_back(x, along(x, dim, slice(start, end, step)), source)


@lowers("select_scatter")
def select_scatter(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    return _put_back(x, along(x, dim, index), source)


def _reversible(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a view that has each element once, and so may be the inverse of an earlier one."""

    def lowering(x: Tensor, how: Any) -> Tensor:
        y, change = function(x, how), x.node
        if not _is_write(change):
            return y
        axes = axes_of(y.extents)
        at = dict(_bases(y.node, axes))[change]
        written = dict(_bases(change.inputs[0], change.indices))
        for base, place in _bases(change.inputs[0], at):
            if _same(base.shape, y.extents) and _same(place, axes):
                y = Tensor(base)
                _repeat(change, y, written[base])
                break
        return y

    return lowering


lowers("view.default _unsafe_view")(_reversible(tdsl.reshape))
lowers("permute prims.transpose")(_reversible(tdsl.permute_dims))
lowers("unsqueeze")(_reversible(tdsl.expand_dims))

"""The strides that NumPy would give a tensor, which decide whether a reshape is a view.

Each answer is None where it is not known.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from tdsl.ir.expr import index
from tdsl.ir.expr.expression import ONE, ZERO, Expr
from tdsl.ir.graph.nodes import Argument, Node, Reindex, axes_of
from tdsl.lang.tracer.context import decide
from tdsl.lang.tracer.shapes import count, integer
from tdsl.lang.tracer.tensor import Tensor


def _keeps_order(node: Node) -> bool:
    if isinstance(node, Argument):
        steps = [abs(s) for s, n in zip(node.strides, node.shape, strict=True) if n is not ONE]
        return all(decide(outer >= inner) for outer, inner in pairwise(steps))
    if isinstance(node, Reindex):
        axes = axes_of(node.shape)
        used = [[k for k, axis in enumerate(axes) if axis in each.free] for each in node.indices]
        firsts = [each[0] for each in used if each]
        return len(node.inputs) == 1 and firsts == sorted(firsts)
    return True


def _is_row_major(node: Node) -> bool:
    """NumPy lays a result out like its operands, so it is row-major if all its sources are."""
    pending, seen = [node], {node}
    while pending:
        node = pending.pop()
        if sum(length is not ONE for length in node.shape) > 1 and not _keeps_order(node):
            return False
        pending += [each for each in node.inputs if each not in seen]
        seen.update(node.inputs)
    return True


def strides(x: Tensor) -> Sequence[Expr] | None:
    *views, base = x.lineage()
    if isinstance(base.origin, Argument) and base.is_argument:
        found = base.origin.strides
    elif base.origin is None or base.ndim < 2 or _is_row_major(base.origin):
        found = tuple(count(base.extents[k + 1 :]) for k in range(base.ndim))
    else:
        return None
    for view in reversed(views):
        assert view.link is not None
        terms = zip(view.link.indices, found, strict=True)
        offset = index.recombine(sum((i * stride for i, stride in terms), ZERO))
        offset *= 2 if view.link.name == "part" else 1  # of a complex number
        steps = [index.coefficient(offset, axis) for axis in axes_of(view.extents)]
        found = tuple(step for step in steps if step is not None)
        if len(found) < len(steps):
            return None
    return found


def _can_merge(x: Tensor, pairs: Sequence[tuple[int, int]]) -> bool | None:
    """Whether each pair of axes steps through memory as one axis would."""
    if not pairs:
        return True
    steps = strides(x)
    if steps is None:
        return None
    return all(decide(steps[a].equals(steps[b] * x.extents[b])) for a, b in pairs)


def _neighbours(x: Tensor) -> list[tuple[int, int]]:
    return list(pairwise(k for k, length in enumerate(x.extents) if length is not ONE))


def can_reshape(x: Tensor, shape: Sequence[Expr]) -> bool | None:
    """Neighbouring axes must merge, unless the new shape has a boundary between them too."""
    boundaries = [count(shape[k:]) for k in range(1, len(shape))]

    def is_kept(axis: int) -> bool:
        inner = integer(count(x.extents[axis:]))
        return inner in map(integer, boundaries) or any(decide(inner.equals(n)) for n in boundaries)

    return _can_merge(x, [(a, b) for a, b in _neighbours(x) if not is_kept(b)])


def is_contiguous(x: Tensor) -> bool | None:
    axes = [k for k, length in enumerate(x.extents) if length is not ONE]
    steps = strides(x)
    if steps is None:
        return None
    return not axes or (decide(steps[axes[-1]].equals(1)) and _can_merge(x, _neighbours(x)))

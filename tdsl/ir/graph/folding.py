"""Operations on tensors that are known as a function of position, done on that function."""

from __future__ import annotations

from collections.abc import Sequence

from tdsl.ir.dtypes import INDEX, INT64, DType
from tdsl.ir.expr import algebra, index
from tdsl.ir.expr.expression import Expr, postorder
from tdsl.ir.expr.scalar_ops import SCALAR_OPS, ScalarFunction

_LARGEST_TREE = 40  # beyond this a value stays in the graph, where sharing is explicit
_LARGEST_SCALE = 1 << 20
_INDEX_OPS = {"add", "subtract", "negative", "multiply", "abs", "minimum", "maximum", "where"}
_INDEX_OPS |= {"less", "less_equal", "equal", "not_equal"}


def fold_map(op: str | ScalarFunction, values: Sequence[Expr], dtype: DType) -> Expr | None:
    """The value of a Map over Iotas; None if it is costly enough to be worth placing."""
    if isinstance(op, ScalarFunction):
        return None
    if op in ("cast", "bitcast"):
        folded = (algebra.cast if op == "cast" else algebra.bitcast)(values[0], dtype)
    elif (exact := _fold_indices(op, values)) is not None:
        folded = algebra.cast(exact, dtype)
    elif SCALAR_OPS[op].cost == 1 or (SCALAR_OPS[op].is_exact and not any(map(varies, values))):
        folded = algebra.apply(op, *values)
    else:
        return None
    return folded if _is_small(folded) else None


def varies(value: Expr) -> bool:
    """Whether `value` depends on the position."""
    return any(name.op == "axis" for name in value.free)


def _fold_indices(op: str, values: Sequence[Expr]) -> Expr | None:
    """int64 arithmetic as index arithmetic, which simplifies, where the two must agree."""
    if values[-1].dtype is not INT64:
        return None
    numbers = [value for value in values if value.dtype is INT64]
    if not all(n.is_constant or (n.op == "cast" and n.args[0].dtype is INDEX) for n in numbers):
        return None
    args = [algebra.cast(value, INDEX) if value.dtype is INT64 else value for value in values]
    is_division = op in ("floor_divide", "remainder") and index.bounds(args[1])[0] > 0
    if not (op in _INDEX_OPS or is_division) or not _cannot_wrap(args):
        return None
    result = algebra.apply(op, *args)
    return result if _cannot_wrap([result]) else None


def _cannot_wrap(values: Sequence[Expr]) -> bool:
    """True of small multiples of positions and extents, which memory keeps far below 2**63."""
    for expr in postorder(values, lambda expr: expr.op == "axis"):
        if expr.op in ("product", "cast") or (expr.op == "symbol" and expr.value[1] is None):
            return False
        if expr.op in ("sum", "constant"):
            offset, scales = expr.value if expr.op == "sum" else (expr.value, ())
            if abs(offset) > _LARGEST_SCALE**2 or sum(map(abs, scales)) > _LARGEST_SCALE:
                return False
    return True


def _is_small(root: Expr) -> bool:
    pending = [root]
    for _ in range(_LARGEST_TREE):
        expr = pending.pop()
        if expr.op != "axis":
            pending.extend(expr.args)
        if not pending:
            return True
    return False

"""Building, rewriting and evaluating expressions. Every rule here keeps a result's exact bits."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from tdsl.ir.dtypes import BOOL, INDEX, DType
from tdsl.ir.expr import index
from tdsl.ir.expr.expression import (
    ACCESSES,
    FALSE,
    REMEMBERED,
    TRUE,
    Expr,
    Operand,
    constant,
    make,
    postorder,
    wrap,
)
from tdsl.ir.expr.scalar_ops import SCALAR_OPS

_INDEX_RULES: dict[str, Callable[..., Expr]] = {
    "add": lambda a, b: index.linear([(1, a), (1, b)]),
    "subtract": lambda a, b: index.linear([(1, a), (-1, b)]),
    "negative": lambda a: index.linear([(-1, a)]),
    "multiply": lambda a, b: index.product([a, b]),
    "floor_divide": lambda a, b: index.divide(a, b)[0],
    "remainder": lambda a, b: index.divide(a, b)[1],
    "minimum": lambda a, b: index.extreme("minimum", a, b),
    "maximum": lambda a, b: index.extreme("maximum", a, b),
    "abs": lambda a: index.extreme("maximum", a, -a),
    "less": index.less,
    "less_equal": lambda a, b: index.less(a - 1, b) if a.is_constant else index.less(a, b + 1),
    "equal": index.equal,
    "not_equal": lambda a, b: ~index.equal(a, b),
}


_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "floor_divide": 1}  # on the right
# Sizes are evaluated all the time, and NumPy takes far longer over one number than Python does.
_WHOLE = frozenset({int, bool})
_ON_WHOLE_NUMBERS: dict[str, Callable[..., Any]] = {
    "less": operator.lt,
    "equal": operator.eq,
    "minimum": min,
    "maximum": max,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "floor_divide": lambda a, b: a // b if b else 0,
    "remainder": lambda a, b: a % b if b else 0,
}


def apply(op: str, *operands: Operand) -> Expr:
    """A scalar operation. Python numbers take the dtype of the other operands."""
    if op == "where":
        return where(*operands)
    dtype, has_numbers = INDEX, False
    for each in operands:
        if type(each) is Expr:
            dtype = each.dtype
        else:
            has_numbers = True
    if not has_numbers:
        return _apply(op, *operands)
    return _apply(op, *[e if type(e) is Expr else constant(e, dtype) for e in operands])


@lru_cache(REMEMBERED)
def _apply(op: str, *args: Expr) -> Expr:
    dtype = args[0].dtype
    assert all(arg.dtype is dtype for arg in args), f"{op} of {[arg.dtype for arg in args]}"
    if dtype is INDEX and op in _INDEX_RULES:
        return _INDEX_RULES[op](*args)
    record = SCALAR_OPS[op]
    result = BOOL if record.is_predicate else dtype
    if record.is_exact and all(arg.is_constant for arg in args):
        with np.errstate(all="ignore"):
            return constant(record.reference(*[dtype.numpy.type(a.value) for a in args]), result)
    if dtype is BOOL and op in ("bitwise_and", "bitwise_or"):
        neutral = TRUE if op == "bitwise_and" else FALSE
        for this, other in (args, args[::-1]):
            if this.is_constant or this is other:
                return other if this is neutral else this
    if dtype.is_integer and args[-1].is_constant and _NEUTRAL.get(op) == args[-1].value:
        return args[0]
    if op == "invert" and args[0].op == "invert":
        return args[0].args[0]
    return make(op, result, args)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Expr:
    dtype = next((each.dtype for each in (if_true, if_false) if isinstance(each, Expr)), INDEX)
    condition, if_true, if_false = (
        wrap(condition, BOOL),
        wrap(if_true, dtype),
        wrap(if_false, dtype),
    )
    assert condition.dtype is BOOL and if_true.dtype is if_false.dtype
    if if_true.op == "where" and if_true.args[0] is condition:
        if_true = if_true.args[1]
    if condition.is_constant or if_true is if_false:
        return if_false if condition is FALSE else if_true
    return make("where", dtype, (condition, if_true, if_false))


def minimum(left: Operand, right: Operand) -> Expr:
    return apply("minimum", left, right)


def maximum(left: Operand, right: Operand) -> Expr:
    return apply("maximum", left, right)


def ceil_divide(dividend: Operand, divisor: Operand) -> Expr:
    dividend = wrap(dividend)
    divisor = wrap(divisor, dividend.dtype)
    return (dividend + (divisor - 1)) // divisor


def all_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(operator.and_, conditions, TRUE)


def cast(value: Expr, dtype: DType) -> Expr:
    """Convert as `astype` does. A float that an integer cannot hold gives some fixed integer."""
    if value.dtype is dtype:
        return value
    if value.is_constant:
        lossy = value.dtype.is_float and dtype.is_integer
        if not lossy or dtype.lowest <= value.value <= dtype.highest:
            with np.errstate(all="ignore"):
                return constant(value.dtype.numpy.type(value.value).astype(dtype.numpy), dtype)
    widened = value.op == "cast" and value.dtype.numpy == value.args[0].dtype.numpy
    if widened and value.args[0].dtype is INDEX:
        return cast(value.args[0], dtype)
    return make("cast", dtype, (value,))


def bitcast(value: Expr, dtype: DType) -> Expr:
    assert value.dtype.bytes == dtype.bytes
    if value.op == "bitcast":
        value = value.args[0]
    return value if value.dtype is dtype else make("bitcast", dtype, (value,))


def read(source: Expr, indices: Sequence[Expr], mask: Expr = TRUE) -> Expr:
    return _access("read", source, mask, *indices)


def load(source: Expr, offset: Expr, mask: Expr = TRUE) -> Expr:
    return _access("load", source, mask, offset)


def _access(op: str, source: Expr, mask: Expr, *position: Expr) -> Expr:
    if mask is FALSE:
        return constant(0, source.dtype)
    return make(op, source.dtype, (source, mask, *position))


def conjuncts(condition: Expr) -> Iterator[Expr]:
    inner = condition.args[0] if condition.op == "invert" else None
    if condition.op == "bitwise_and":
        for each in condition.args:
            yield from conjuncts(each)
    elif inner is not None and inner.op == "bitwise_or":
        for each in inner.args:
            yield from conjuncts(~each)
    elif condition is not TRUE:
        yield condition


def shuffle(lanes: Iterable[int], *vectors: Expr) -> Expr:
    """Pick lanes of one or two vectors. A scalar stands for a vector of copies of itself."""
    if vectors[0].width == 1 and vectors[0] is vectors[-1]:
        return vectors[0]
    return make("shuffle", vectors[0].dtype, vectors, tuple(lanes))


def any_lane(mask: Expr) -> Expr:
    """A scalar: whether any lane is true."""
    if mask.width == 1:
        return mask
    return make("shuffle", BOOL, (make("any", BOOL, (mask,)),), (0,))


def rebuild(expr: Expr, args: Sequence[Expr]) -> Expr:
    """`expr` with other arguments, simplified."""
    op = expr.op
    if tuple(args) == expr.args:
        return expr
    if op == "sum":
        return index.linear(zip(expr.value[1], args, strict=True), expr.value[0])
    if op == "product":
        return index.product(args)
    if op in SCALAR_OPS:
        return where(*args) if op == "where" else _apply(op, *args)
    if op == "cast":
        return cast(args[0], expr.dtype)
    if op in ACCESSES:
        return _access(op, *args)
    if op == "shuffle":
        return shuffle(expr.value, *args)
    return make(op, expr.dtype, tuple(args), expr.value)


def rewrite(
    roots: Sequence[Expr],
    rule: Callable[[Expr], Expr],
    skip: Callable[[Expr], bool] | None = None,
) -> list[Expr]:
    """Apply `rule` to every expression from the leaves up, leaving those that `skip` accepts."""
    done: dict[Expr, Expr] = {}
    for expr in postorder(roots, skip):
        done[expr] = rule(rebuild(expr, tuple(map(done.get, expr.args, expr.args))))
    return [done.get(root, root) for root in roots]


def substitute_all(roots: Sequence[Expr], values: Mapping[Expr, Expr]) -> list[Expr]:
    """Replace names, all at once."""
    done = dict(values)
    names = frozenset(values)
    for expr in postorder(roots, lambda expr: expr in names or names.isdisjoint(expr.free)):
        done[expr] = rebuild(expr, tuple(map(done.get, expr.args, expr.args)))
    return [done.get(root, root) for root in roots]


def substitute(root: Expr, values: Mapping[Expr, Expr]) -> Expr:
    return root if root.free.isdisjoint(values) else substitute_all([root], values)[0]


def swap_all(roots: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    """Replace whole subexpressions."""
    done = dict(replacements)
    for expr in postorder(roots, replacements.__contains__):
        done[expr] = rebuild(expr, [done[arg] for arg in expr.args])
    return [done[root] for root in roots]


def swap(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return swap_all([root], replacements)[0]


def masked(roots: Sequence[Expr], mask: Expr) -> list[Expr]:
    """`roots`, touching memory only where `mask` holds."""

    def rule(expr: Expr) -> Expr:
        if expr.op not in ACCESSES:
            return expr
        return _access(expr.op, expr.buffer, expr.mask & mask, *expr.indices)

    return list(roots) if mask is TRUE else rewrite(roots, rule)


def evaluate(root: Expr, values: Mapping[Expr, Any]) -> Any:
    """The value of `root`, given a number or a NumPy array for each name in it."""
    if root.is_constant:
        return root.value
    if type(values.get(root)) is int:
        return values[root]
    done: dict[Expr, Any] = {}
    with np.errstate(all="ignore"):
        for expr in postorder([root], values.__contains__):
            args = [done[arg] if arg in done else values[arg] for arg in expr.args]
            done[expr] = _evaluate_one(expr, args)
    result = done[root] if root in done else values[root]
    return result if type(result) in _WHOLE or np.ndim(result) else np.asarray(result).item()


def _evaluate_one(expr: Expr, args: list[Any]) -> Any:
    op, scalar_type = expr.op, expr.dtype.numpy.type
    if op == "constant":
        return expr.value if expr.dtype is INDEX else scalar_type(expr.value)
    if op == "lane":
        return np.arange(expr.value)
    if op == "sum":
        return sum(map(operator.mul, expr.value[1], args), expr.value[0])
    if op == "product":
        return reduce(operator.mul, args)
    if op == "call":
        return np.vectorize(expr.value.reference, otypes=[expr.dtype.numpy])(*args)
    if not args:
        raise KeyError(f"no value for {expr}")
    if (
        op in _ON_WHOLE_NUMBERS
        and expr.args[0].dtype in (INDEX, BOOL)
        and _WHOLE.issuperset(map(type, args))
    ):
        return _ON_WHOLE_NUMBERS[op](*args)
    typed = [np.asarray(value, arg.dtype.numpy) for value, arg in zip(args, expr.args, strict=True)]
    if op == "cast":
        return typed[0].astype(scalar_type)
    if op == "bitcast":
        return typed[0].view(scalar_type)
    return SCALAR_OPS[op].reference(*typed)

"""Scalar expressions in the terms that both TT-Lang's compiler and its simulator have.

Those include no `where` and no comparison. So a truth value is plus or minus infinity, which makes
`and` a minimum, `or` a maximum, and a selection three of them. A NaN would get through those, so
an operation that could make one is given a harmless operand wherever its result is not wanted.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import reduce

from tdsl.ir.dtypes import FLOAT32
from tdsl.ir.expr.expression import Expr, constant, make

FUNCTIONS = {"maximum": "max", "minimum": "min"} | {
    name: name
    for name in (
        *("exp", "exp2", "expm1", "log", "sqrt", "rsqrt", "recip", "square", "abs", "sign"),
        *("sin", "cos", "tan", "asin", "acos", "atan", "tanh", "floor", "ceil", "trunc"),
        *("relu", "sigmoid", "silu", "gelu"),
    )
}
OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "matmul": "@"}
_PARTIAL = {"log", "sqrt", "rsqrt", "recip", "asin", "acos", "divide"}  # in their last operand
_OVERFLOWING = {"exp", "exp2", "expm1"}

Value = Expr | float


def number(value: Value) -> Expr:
    return value if isinstance(value, Expr) else constant(value, FLOAT32)


YES, NO = number(math.inf), number(-math.inf)


def operation(op: str, *operands: Value) -> Expr:
    args = tuple(map(number, operands))
    first, last = args[0], args[-1]
    if op == "negative" and (first.is_constant or first.op == "negative"):
        return number(-first.value) if first.is_constant else first.args[0]
    if op in ("minimum", "maximum"):
        neutral = YES if op == "minimum" else NO
        for this, other in ((first, last), (last, first)):
            if this is neutral or this is other:
                return other
            if this is number(0) and op == "maximum":
                return operation("relu", other)
    if op == "multiply" and first is last:
        return operation("square", first)
    if op == "divide" and first is number(1):
        return operation("rsqrt", *last.args) if last.op == "sqrt" else operation("recip", last)
    return make(op, FLOAT32, args)


def inequality(margin: Expr) -> Expr:
    """Whether an index is at least 0. It is read from a table of masks."""
    if margin.is_constant:
        return YES if margin.value >= 0 else NO
    return make("inequality", FLOAT32, (margin,))


def both(conditions: Iterable[Expr]) -> Expr:
    return reduce(lambda a, b: operation("minimum", a, b), dict.fromkeys(conditions), YES)


def select(condition: Expr, chosen: Value, other: Value) -> Expr:
    """It stays whole until it is printed, so that a product can look inside."""
    if condition.is_constant:
        return number(chosen if condition is YES else other)
    return operation("select", condition, chosen, other)


def selected(condition: Expr, chosen: Expr, other: Expr) -> Expr:
    opposite = operation("negative", condition)
    if other is NO or chosen is NO:
        return both([chosen, condition] if other is NO else [other, opposite])
    if other is number(0):
        limit = operation("relu", condition)
        return operation("maximum", both([chosen, limit]), operation("negative", limit))
    return operation("maximum", both([chosen, condition]), both([other, opposite]))


def finite(largest: Expr) -> Expr:
    """What an online softmax subtracts from its scores, even if all of them are masked."""
    return operation("maximum", largest, -3e38)


_SAFE = "safe"  # marks an operation whose operand is known to be in its domain


def lowest(expr: Expr, known: Mapping[Expr, float]) -> float:
    """A bound that is 0 or more, or else -1. `known` has those of some buffers."""
    if expr.op in ("constant", "read"):
        return float(expr.value if expr.is_constant else known.get(expr.buffer, -1))
    if expr.op in ("square", "abs", "relu", "exp", "exp2", "sigmoid", "sqrt"):
        return 0
    if expr.op in ("add", "multiply", "divide", "select"):
        last = lowest(expr.args[-1], known)
        first = lowest(expr.args[-2], known) if last >= 0 else -1
        return -1 if first < 0 else first + last if expr.op == "add" else 0
    return -1


def marked(expr: Expr, known: Mapping[Expr, float]) -> Expr:
    """With a mark if its operand cannot leave its domain, as in `1 / sqrt(x * x + 1e-5)`."""
    if expr.op not in _PARTIAL - {"asin", "acos"}:
        return expr
    operand = expr.args[-1]
    is_root = operand.op == "sqrt" and lowest(operand.args[0], known) > 0
    least = lowest(operand, known)
    is_safe = is_root or least > 0 or (least == 0 and expr.op == "sqrt")
    return make(expr.op, FLOAT32, expr.args, _SAFE) if is_safe else expr


def may_leave_domain(expr: Expr) -> bool:
    return expr.op in _PARTIAL and expr.value is None and not expr.args[-1].is_constant


def guarded(root: Expr, padding: Iterable[Expr] = ()) -> Expr:
    """`root`, making no NaN on a side that is not selected, nor where one of `padding` is false."""
    edges = tuple(padding)
    done: dict[tuple[Expr, tuple[Expr, ...]], Expr] = {}

    def visit(expr: Expr, taken: tuple[Expr, ...]) -> Expr:
        if expr.op in ("read", "inequality") or not expr.args:
            return expr
        if (expr, taken) in done:
            return done[expr, taken]
        if expr.op == "select":
            condition = visit(expr.args[0], taken)
            sides = zip(expr.args[1:], (condition, operation("negative", condition)), strict=True)
            args = [condition, *(visit(side, (*taken, holds)) for side, holds in sides)]
        else:
            args = [visit(each, taken) for each in expr.args]
        real = [each for each in edges if each.free <= args[-1].free]
        if may_leave_domain(expr):
            args[-1] = select(both([*real, *taken]), args[-1], 1)
        elif expr.op in _OVERFLOWING:
            args[-1] = select(both(real), args[-1], NO)
        done[expr, taken] = make(expr.op, FLOAT32, tuple(args), expr.value)
        return done[expr, taken]

    return visit(root, ())


def _binary(op: str) -> Callable[[Value, Value], Expr]:
    return lambda a, b: operation(op, a, b)


add, subtract, multiply, divide = map(_binary, ("add", "subtract", "multiply", "divide"))


def _order(a: Expr, b: Expr) -> Expr:
    """-1, 0 or 1. Two equal infinities have no difference, so a constant one is left out."""
    if b.is_constant and math.isinf(b.value):
        limit = math.copysign(3.38e38, b.value)
        beyond = operation("minimum" if b is YES else "maximum", a, limit)
        return operation("sign", subtract(beyond, limit))
    if a.is_constant:
        return operation("negative", _order(b, a))
    return operation("sign", a if b is number(0) else subtract(a, b))


def _less(a: Expr, b: Expr) -> Expr:
    return multiply(subtract(_order(b, a), 0.5), YES)


def _differs(a: Expr, b: Expr) -> Expr:
    return multiply(subtract(operation("abs", _order(a, b)), 0.5), YES)


def _erf(x: Expr) -> Expr:
    """Formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7."""
    t = divide(1, add(1, multiply(0.3275911, operation("abs", x))))
    series = multiply(1.061405429, t)
    for each in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = multiply(add(series, each), t)
    tail = multiply(series, operation("exp", operation("negative", multiply(x, x))))
    return multiply(operation("sign", x), subtract(1, tail))


def _gelu_tanh(x: Expr) -> Expr:
    cubic = multiply(x, add(1, multiply(0.044715, multiply(x, x))))
    return multiply(x, operation("sigmoid", multiply(math.sqrt(8 / math.pi), cubic)))


def _power(base: Expr, exponent: Expr) -> Expr | None:
    if exponent.is_constant and exponent.value.is_integer():
        result, square, count = None, base, abs(int(exponent.value))
        for bit in range(count.bit_length()):
            if count >> bit & 1:
                result = square if result is None else multiply(result, square)
            square = multiply(square, square)
        return number(1) if result is None else divide(1, result) if exponent.value < 0 else result
    if base.is_constant and base.value > 0:
        return operation("exp", multiply(exponent, math.log(base.value)))
    if exponent.is_constant:
        return operation("exp", multiply(operation("log", base), exponent))
    return None


def _logaddexp(a: Expr, b: Expr) -> Expr:
    top = operation("maximum", a, b)
    rest = operation("exp", subtract(operation("minimum", a, b), finite(top)))
    return add(top, operation("log", add(1, rest)))


def _hyperbolic(op: str, join: Callable[[Value, Value], Expr]) -> Callable[[Expr], Expr]:
    return lambda x: multiply(join(operation(op, x), operation(op, operation("negative", x))), 0.5)


# The scalar operations that TT-Lang lacks, or None for operands that rule it out.
COMPOSED: dict[str, Callable[..., Expr | None]] = {
    "where": select,
    "less": _less,
    "less_equal": lambda a, b: operation("negative", _less(b, a)),
    "not_equal": lambda a, b: None if a is b else _differs(a, b),
    "equal": lambda a, b: None if a is b else operation("negative", _differs(a, b)),
    "invert": lambda a: operation("negative", a),
    "bitwise_and": _binary("minimum"),
    "bitwise_or": _binary("maximum"),
    "bitwise_xor": lambda a, b: operation("negative", multiply(a, b)),
    "fma": lambda a, b, c: add(multiply(a, b), c),
    "log2": lambda x: multiply(operation("log", x), 1 / math.log(2)),
    "log10": lambda x: multiply(operation("log", x), 1 / math.log(10)),
    "log1p": lambda x: operation("log", add(1, x)),
    "sinh": _hyperbolic("expm1", subtract),
    "cosh": _hyperbolic("exp", add),
    "hypot": lambda a, b: operation("sqrt", add(multiply(a, a), multiply(b, b))),
    "logaddexp": _logaddexp,
    "power": _power,
    "erf": _erf,
    "gelu_tanh": _gelu_tanh,
}

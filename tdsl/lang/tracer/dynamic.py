"""Numbers that the program works out as it runs: counters, and what it reads from tensors.

Each number from a tensor is a symbol, so that Python's arithmetic on it is an expression like any
other. An integer's symbol is bound in the graph, where indices may use it. Wherever a value is
wanted, `materialize` turns the expression back into operations on the tensors.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, reduce
from typing import TypeAlias

from tdsl.ir.dtypes import BOOL, FLOAT64, INDEX, INT64, DType
from tdsl.ir.errors import TraceError
from tdsl.ir.expr import algebra
from tdsl.ir.expr.expression import (
    FALSE,
    REMEMBERED,
    TRUE,
    Expr,
    constant,
    dynamic,
    make,
    postorder,
)
from tdsl.ir.expr.inequalities import are_impossible
from tdsl.ir.graph.nodes import Assert, Bind, Iota, Map, Node, Shape
from tdsl.ir.records import record
from tdsl.lang.tracer.context import current, decide, emit, failure_message, needs_value
from tdsl.lang.tracer.scopes import Scope

Interval: TypeAlias = tuple[int, int]

WIDEST: Interval = (int(INT64.lowest), int(INT64.highest))
FARTHEST = 1 << 60  # no extent is longer, and no loop lives to count this far
# What the sizes and integer arguments may be guarded to stay below, the mildest first.
_SIZE_LIMITS = (FARTHEST, 1 << 30, 1 << 20)
_PIECEWISE = ("minimum", "maximum", "where", "equal", "bitwise_or")
_MOST_PIECES = 4
_SMALL_RANGE = 1 << 16  # an integer this narrow may index a table with no check


@record
class Origin:
    """Where a dynamic symbol gets its value. A counter has no node."""

    scope: Scope
    node: Node | None
    interval: Interval


def counter(trips: Expr | None) -> Expr:
    trace = current()
    name = dynamic(f"k{len(trace.origins)}", 0, trips)
    trace.origins[name.name] = Origin(trace.scope, None, (0, FARTHEST))
    return name


def from_node(node: Node, within: Interval | None = None, limit: Expr | int | None = None) -> Expr:
    """The value of a 0-d tensor as a Python bool, int or float. An int is below `limit`."""
    trace = current()
    dtype = BOOL if node.dtype is BOOL else FLOAT64 if node.dtype.is_float else INDEX
    if (known := trace.scope.recall((node, within))) is not None:
        return known
    low, high = within or (WIDEST if dtype is not INDEX else _interval_of(node.dtype))
    if node.dtype.is_integer and node.dtype.highest > INT64.highest:
        signed = _map("cast", [node], INT64)
        fail_if(_map("less", [signed, materialize(constant(0))], BOOL), OverflowError, TOO_WIDE)
    value = _map("cast", [node], stored_dtype(dtype))
    if dtype is INDEX:
        limit = high + 1 if 0 <= low <= high < _SMALL_RANGE else limit
        name = dynamic(f"v{len(trace.origins)}", 0 if low >= 0 else None, limit)
        emit(Bind, shape=(), dtype=INT64, inputs=(value,), symbol=name)
    else:
        name = make("symbol", dtype, (), (f"v{len(trace.origins)}", None, "dynamic"))
    trace.origins[name.name] = Origin(trace.scope, value, (low, high))
    trace.scope.known[node, within] = name
    return name


def from_node_if_needed(node: Node) -> tuple[Expr, Callable[[], bool]]:
    """The symbol for a 0-d int64, and a function to call before it is used, which binds it."""
    trace = current()
    scope, name = trace.scope, dynamic(f"v{len(trace.origins)}")
    trace.origins[name.name] = Origin(scope, node, WIDEST)

    @cache
    def bind() -> bool:
        # An attempt that has been kept is now part of the scope around it.
        around = [each for each in trace.scope.outwards() if each.number <= scope.number]
        bound = Bind(shape=(), dtype=INT64, inputs=(node,), symbol=name, source=node.source)
        around[0].nodes.append(bound)
        return True

    return name, bind


TOO_WIDE = "a Python int has outgrown 64 bits; use a float, or NumPy's integers, which wrap"


def _interval_of(dtype: DType) -> Interval:
    return int(dtype.lowest), int(min(dtype.highest, INT64.highest))


def stored_dtype(dtype: DType) -> DType:
    return INT64 if dtype is INDEX else dtype


def origins(expr: Expr) -> Iterator[Origin]:
    known = current().origins
    for name in expr.free:
        if name.op == "symbol" and len(name.value) > 2 and name.name in known:
            yield known[name.name]


def require_visible(expr: Expr) -> Expr:
    if not all(origin.scope.is_visible for origin in origins(expr)):
        raise TraceError(ESCAPED)
    return expr


ESCAPED = (
    "a value that was made inside a loop or a branch is used outside it, by a route that cannot "
    "be compiled, such as a cache or a closure; assign it to a variable"
)


def uses_data(expr: Expr) -> bool:
    return any(origin.node is not None for origin in origins(expr))


def is_index_arithmetic(expr: Expr) -> bool:
    """Whether the graph knows all its symbols."""
    return not any(name.dtype is not INDEX and name.is_dynamic for name in expr.free)


def materialize(root: Expr, shape: Shape = ()) -> Node:
    """A tensor with this value. An index becomes an int64."""
    scope, known = current().scope, current().origins
    nodes: dict[Expr, Node] = {}

    def is_leaf(expr: Expr) -> bool:
        return expr.op in ("symbol", "axis") or not uses_data(expr)

    def node_of(expr: Expr) -> Node:
        if expr not in nodes:
            origin = known.get(expr.name) if expr.op == "symbol" and expr.is_dynamic else None
            nodes[expr] = (origin and origin.node) or scope.recall(expr) or iota(expr)
        return nodes[expr]

    def iota(expr: Expr) -> Node:
        own = shape if any(name.op == "axis" for name in expr.free) else ()
        value = algebra.cast(expr, stored_dtype(expr.dtype))
        return emit(Iota, shape=own, dtype=value.dtype, value=value)

    for expr in postorder([require_visible(root)], lambda e: is_leaf(e) or bool(scope.recall(e))):
        nodes[expr] = _operation(expr, node_of)
        if not nodes[expr].shape:
            scope.known[expr] = nodes[expr]
    result = node_of(root)
    if result.shape == shape:
        return result
    everywhere = emit(Iota, shape=shape, dtype=BOOL, value=TRUE)
    return _map("where", [everywhere, result, result], result.dtype)


def _operation(expr: Expr, node_of: Callable[[Expr], Node]) -> Node:
    args = list(map(node_of, expr.args))
    if expr.op == "product":
        return reduce(lambda a, b: _map("multiply", [a, b], INT64), args)
    if expr.op != "sum":
        return _map(expr.op, args, stored_dtype(expr.dtype))
    offset, scales = expr.value
    terms = [
        term if scale == 1 else _map("multiply", [term, node_of(constant(scale))], INT64)
        for scale, term in zip(scales, args, strict=True)
    ]
    terms += [node_of(constant(offset))] if offset else []
    return reduce(lambda a, b: _map("add", [a, b], INT64), terms)


def _map(op: str, inputs: list[Node], dtype: DType) -> Node:
    if op == "cast" and inputs[0].dtype is dtype:
        return inputs[0]
    shape = max((each.shape for each in inputs), key=len)
    compute = tuple(each.dtype for each in inputs)
    return emit(Map, shape=shape, dtype=dtype, inputs=tuple(inputs), op=op, compute=compute)


def as_index(expr: Expr, within: Interval) -> Expr:
    """An int64 expression as an index that is known to lie in an interval."""
    return constant(expr.value) if expr.is_constant else from_node(materialize(expr), within)


def select(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    if condition.is_constant or if_true is if_false:
        return if_false if condition is FALSE else if_true
    if if_true.dtype is BOOL:
        if if_true.is_constant:
            return condition | if_false if if_true is TRUE else ~condition & if_false
        if if_false.is_constant:
            return ~condition | if_true if if_false is TRUE else condition & if_true
    result = algebra.where(condition, if_true, if_false)
    if result.dtype is not INDEX or is_index_arithmetic(condition):
        return result
    return from_node(materialize(result), interval(result))


def _interval(expr: Expr, limit: int) -> Interval:
    known, found = current().origins, dict[Expr, Interval]()

    def of(part: Expr) -> Interval:
        if part.op == "constant":
            return part.value, part.value
        if part.op != "symbol":
            return found.get(part, WIDEST)
        if not part.is_dynamic:
            return max(-limit, -limit if part.value[1] is None else part.value[1]), limit
        low, high = known[part.name].interval
        return low, max(min(high, _interval(part.args[0], limit)[1]), low) if part.args else high

    for part in postorder([expr], lambda e: e.op == "symbol" or e.dtype is not INDEX):
        if part.args:
            found[part] = _combine(part, list(map(of, part.args)))
    return of(expr)


def _combine(expr: Expr, args: list[Interval]) -> Interval:
    def times(left: Interval, right: Interval) -> Interval:
        corners = [a * b for a, b in itertools.product(left, right)]
        return min(corners), max(corners)

    if expr.op == "sum":
        terms = [times((k, k), each) for k, each in zip(expr.value[1], args, strict=True)]
        return expr.value[0] + sum(t[0] for t in terms), expr.value[0] + sum(t[1] for t in terms)
    if expr.op == "product":
        return reduce(times, args)
    if expr.op == "cast":
        return WIDEST
    (a, b), (c, d) = args[-2:]
    if expr.op in ("minimum", "maximum"):
        pick = min if expr.op == "minimum" else max
        return pick(a, c), pick(b, d)
    if expr.op == "remainder":
        return min(c + 1, 0), max(d - 1, 0)
    if expr.op == "floor_divide":
        if c >= 0:
            return min(a // max(c, 1), 0), max(b // max(c, 1), 0)
        return -max(-a, b), max(-a, b)
    return (min(a, c), max(b, d)) if expr.op == "where" else WIDEST


def _sizes_stay_within(expr: Expr, limit: int) -> bool:
    """Guard the symbols of the call in `expr` to this magnitude, if they have it now."""
    sizes = current().sizes
    names = [n for n in expr.free if n.op == "symbol" and n.dtype is INDEX and not n.is_dynamic]
    if any(abs(sizes.hint(name)) > limit for name in names):
        return False
    for name in sorted(names, key=lambda each: each.digest):
        is_extent = bool(name.value[1])
        if not (is_extent and limit >= FARTHEST):
            decide(name < limit + 1)
            decide(name < -limit)
    return True


def interval(expr: Expr) -> Interval:
    """The least and greatest value of an index, in any call that this trace serves."""
    for limit in (FARTHEST, 1 << 63):
        if limit > FARTHEST or _sizes_stay_within(expr, limit):
            low, high = _interval(expr, limit)
            break
    return max(low, WIDEST[0]), min(high, WIDEST[1])


def lies_within(expr: Expr, lowest: float, highest: float) -> bool:
    """True only if an index always does, were it computed without wrapping."""
    for limit in _SIZE_LIMITS:
        low, high = _interval(expr, limit)
        if lowest <= low and high <= highest:
            return _sizes_stay_within(expr, limit)
    return False


def assume(condition: Expr) -> None:
    """From here to the end of the scope, the condition is known to hold."""
    scope = current().scope
    for part in algebra.conjuncts(condition):
        scope.known["holds", part] = True
        if is_index_arithmetic(part) and _pieces(part) <= 2 and part not in scope.facts:
            scope.facts.append(part)


def is_certain(condition: Expr, *, may_guard: bool = True) -> bool:
    """True only if the condition always holds here, if need be under a guard on the sizes."""
    trace = current()
    for part in algebra.conjuncts(trace.sizes.resolve(condition)):
        attempt = "unproved", part, may_guard, len(trace.scope.facts)
        if trace.scope.recall(("holds", part)):
            continue
        if attempt in trace.scope.known or not _prove(part, may_guard):
            trace.scope.known[attempt] = True
            return False
        trace.scope.known["holds", part] = True
    return True


def _prove(claim: Expr, may_guard: bool) -> bool:
    trace, sizes = current(), current().sizes
    if claim is FALSE or not is_index_arithmetic(claim) or _pieces(claim) > _MOST_PIECES:
        return False
    if may_guard and not claim.is_dynamic:
        return bool(sizes.hint(claim)) and decide(claim)
    # Each piece doubles the cases of a proof, so it gets only the latest facts that bear on it.
    names, pieces, facts = set(claim.free), _pieces(claim), list[Expr]()
    for fact in map(sizes.resolve, reversed(trace.scope.facts)):
        own = [name for name in fact.free if name.is_dynamic]
        if (not own or names.intersection(own)) and pieces + _pieces(fact) <= _MOST_PIECES:
            names, pieces, facts = names.union(own), pieces + _pieces(fact), [*facts, fact]
    if not may_guard:
        return are_impossible([*facts, ~claim])
    sizes.facts = facts
    try:
        return sizes.always(claim)
    finally:
        sizes.facts = trace.scope.facts


@lru_cache(REMEMBERED)
def _pieces(condition: Expr) -> int:
    return sum(each.op in _PIECEWISE for each in postorder([condition]))


def require(condition: Expr, error: type[Exception], message: str) -> None:
    """Make the compiled call raise here unless the condition holds."""
    doubtful = algebra.all_of(part for part in algebra.conjuncts(condition) if not is_certain(part))
    if doubtful is not TRUE:
        if current().catching and current().passes and not uses_data(doubtful):
            raise needs_value(doubtful, f"`except` cannot catch this in a compiled loop: {message}")
        fail_if(materialize(~doubtful), error, message)
        assume(doubtful if doubtful is not FALSE else TRUE)


def fail_if(failed: Node, error: type[Exception], message: str) -> None:
    text = failure_message(message)
    emit(Assert, shape=(), dtype=BOOL, inputs=(failed,), error=error, message=text)


def is_finite(value: Expr) -> Expr:
    return abs(value) < math.inf

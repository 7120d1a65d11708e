"""The one place that decides whether an expression is emitted as it is or as simpler ones."""

from __future__ import annotations

from tdsl.codegen import indices, math
from tdsl.codegen.accesses import expand_load
from tdsl.codegen.arithmetic import ARITHMETIC
from tdsl.codegen.casts import expand_cast
from tdsl.codegen.dots import expand_word
from tdsl.ir.device import Processor
from tdsl.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INDEX, INT64
from tdsl.ir.expr.algebra import apply, cast
from tdsl.ir.expr.expression import Expr
from tdsl.ir.expr.scalar_ops import SCALAR_OPS

_ON_BITS = ("where", "signbit", "nextafter")


def expand(expr: Expr, processor: Processor) -> Expr | None:
    """An equal expression that is nearer to instructions; it may be narrower, down to a scalar."""
    op, args = expr.op, expr.args
    if op == "load":
        return expand_load(expr, processor)
    if op == "word":
        return expand_word(expr)
    if op == "cast":
        (value,) = args
        if value.dtype is INDEX and value.width > 1:
            cheaper = indices.expand_index_cast(value, expr.dtype, processor)
            if cheaper is not None:
                return cheaper
        return expand_cast(value, expr.dtype, processor)
    if op == "bitcast" and BOOL in (expr.dtype, args[0].dtype):
        return cast(args[0], expr.dtype)
    if (record := SCALAR_OPS.get(op)) is None:
        return None
    dtype = args[-1].dtype
    if dtype in (FLOAT16, BFLOAT16) and op not in _ON_BITS:
        return cast(apply(op, *[cast(arg, FLOAT32) for arg in args]), expr.dtype)
    if dtype is INDEX and record.is_predicate:
        return indices.expand_comparison(expr, processor)
    if dtype is INDEX and op in ("floor_divide", "remainder"):
        return indices.expand_division(expr)
    if dtype is INDEX and op in ARITHMETIC:
        return cast(apply(op, *[cast(arg, INT64) for arg in args]), INDEX)
    if dtype.is_float and not record.is_exact and op != "fma":
        return math.expand(op, args, processor)
    return ARITHMETIC[op](expr, processor) if op in ARITHMETIC else None

"""PyTorch's symbolic sizes as the extents of a trace."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from tdsl.ir.expr.expression import Expr
from tdsl.lang.tracer.context import current
from tdsl.lang.tracer.symbolic import unwrapped

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "Min": min,
    "Max": max,
}


def formula(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def paired_sizes(examples: Sequence[Any], values: Sequence[Any]) -> list[tuple[sympy.Expr, Any]]:
    """The formula of each extent and integer among `examples`, beside its value."""
    pairs: list[tuple[Any, Any]] = []
    for example, value in zip(examples, values, strict=True):
        if isinstance(example, torch.Tensor):
            pairs += zip(example.shape, value.shape, strict=True)
        elif isinstance(example, int | torch.SymInt):
            pairs.append((example, value))
    return [(formula(size), value) for size, value in pairs]


def evaluate(expr: sympy.Expr, known: dict[sympy.Expr, Any]) -> Any:
    """Raises KeyError for a symbol or a function that is not known."""
    if expr.is_Integer:
        return int(expr)
    if expr.is_Atom or expr in known:
        return known[expr]
    return _FUNCTIONS[type(expr).__name__](*[evaluate(arg, known) for arg in expr.args])


def tie_extents(examples: Sequence[Any], arguments: Sequence[Any]) -> None:
    """Tell the trace what PyTorch knows: which extents are fixed, vary, or follow from others."""
    facts = paired_sizes(examples, arguments)
    symbols = {expr: extent for expr, extent in reversed(facts) if expr.is_Symbol}
    for expr, extent in facts:
        with contextlib.suppress(KeyError):
            # The comparison is a guard, after which the trace has one name for both sides.
            operator.eq(extent, evaluate(expr, symbols))
    changing = (unwrapped(extent) for expr, extent in facts if expr.free_symbols)
    current().sizes.varying.update(*(each.free for each in changing if isinstance(each, Expr)))

"""The scalar operations: one record each.

All operands of an operation have one dtype, except the condition of `where`. Each means what its
NumPy reference does, on every input. 16-bit floats are only moved, selected and cast: promotion
does their arithmetic in float32.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import field
from typing import Any

import numpy as np

from tdsl.ir.dtypes import DType
from tdsl.ir.records import record


@record
class ScalarOp:
    name: str
    arity: int
    kinds: str  # the dtype kinds that it accepts
    reference: Callable[..., Any]
    cost: int = 1  # roughly, in vector instructions
    is_predicate: bool = False
    is_exact: bool = True  # compiled code gives the reference's bits, so it may be folded


@record
class ScalarFunction:
    """A user's function, already compiled to an LLVM module that defines `symbol`."""

    name: str
    symbol: str
    operands: tuple[DType, ...]
    result: DType
    llvm: str = field(repr=False)
    reference: Callable[..., Any] = field(repr=False, compare=False)
    # A ufunc's loop in this process. The first two operands are its address and that of its data.
    is_foreign: bool = False


def _in_float64(function: Callable[[float], float]) -> Callable[[Any], Any]:
    return lambda x: np.vectorize(function, otypes=[np.float64])(x).astype(np.asarray(x).dtype)


def _sigmoid(x: float) -> float:
    return math.exp(min(x, 0)) / (1 + math.exp(-abs(x)))


def _gated(name: str, gate: Callable[[float], float]) -> ScalarOp:
    """x * gate(x), which tends to -0 as x falls."""
    reference = _in_float64(lambda x: -0.0 if x == -math.inf else x * gate(x))
    return ScalarOp(name, 1, "f", reference, cost=35, is_exact=False)


def _fma(a: Any, b: Any, c: Any) -> Any:
    return (np.asarray(a, np.longdouble) * b + c).astype(np.asarray(a).dtype)


def _from_numpy(names: str, kinds: str, **fields: Any) -> list[ScalarOp]:
    functions = {name: getattr(np, name) for name in names.split()}
    return [ScalarOp(name, f.nin, kinds, f, **fields) for name, f in functions.items()]


SCALAR_OPS = {
    op.name: op
    for op in [
        *_from_numpy("add multiply maximum minimum abs", "biuf"),
        *_from_numpy("subtract negative sign", "iuf"),
        *_from_numpy("divide sqrt", "f", cost=6),
        *_from_numpy("floor_divide remainder fmod", "iuf", cost=16),
        *_from_numpy("floor ceil trunc rint copysign", "f"),
        *_from_numpy("nextafter", "f", cost=8),
        *_from_numpy("bitwise_and bitwise_or bitwise_xor invert", "biu"),
        *_from_numpy("left_shift right_shift", "iu"),
        *_from_numpy("less less_equal equal not_equal", "biuf", is_predicate=True),
        *_from_numpy("signbit", "f", is_predicate=True),
        *_from_numpy("exp exp2 expm1 log log2 log10 log1p tanh", "f", cost=20, is_exact=False),
        *_from_numpy("sin cos tan asin acos atan atan2", "f", cost=30, is_exact=False),
        *_from_numpy("sinh cosh asinh acosh atanh", "f", cost=40, is_exact=False),
        *_from_numpy("hypot logaddexp cbrt", "f", cost=40, is_exact=False),
        *_from_numpy("power", "iuf", cost=80, is_exact=False),
        ScalarOp("erf", 1, "f", _in_float64(math.erf), cost=25, is_exact=False),
        # Composed of the functions above, these would lose their negative tails.
        ScalarOp("sigmoid", 1, "f", _in_float64(_sigmoid), cost=25, is_exact=False),
        _gated("silu", _sigmoid),
        _gated("gelu", lambda x: math.erfc(-x / math.sqrt(2)) / 2),
        _gated(
            "gelu_tanh", lambda x: _sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
        ),
        ScalarOp("where", 3, "biufc", np.where),
        # a * b + c, rounded once if the processor can and twice if not.
        ScalarOp("fma", 3, "f", _fma, is_exact=False),
    ]
}

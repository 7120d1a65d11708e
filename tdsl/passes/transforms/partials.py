"""The derivatives of the scalar operations. At kinks and ties they are JAX's.

A rule takes a tangent `t`, the result `y` and the operands, and gives `t` times the partial
derivative. That product is its own transpose, so one rule serves forward and reverse mode.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from tdsl.passes.transforms.builder import Term

Rule: TypeAlias = Callable[..., Term]


def _divided(t: Term, divisor: Term) -> Term:
    """A divisor that is broadcast is inverted first, which takes fewer divisions."""
    builder = t.builder
    if builder.common_shape([t.node, divisor.node]) == builder.shape(divisor.node):
        return t / divisor
    return t * (1 / divisor)


def _share(t: Term, y: Term, own: Term, other: Term) -> Term:
    """Of a maximum or minimum: all to the operand that it took, or half to each."""
    return own.equals(y)("where", other.equals(y)("where", t * 0.5, t), 0)


def _by_base(t: Term, y: Term, base: Term, exponent: Term) -> Term:
    safe = (exponent.equals(0) & base.equals(0))("where", 1, base)
    return t * (exponent * safe("power", exponent - 1))


def _finite(x: Term) -> Term:
    return x.equals(math.inf)("where", 0, x)


def _gated(t: Term, x: Term, gate: Term, slope: Term | float) -> Term:
    """Of `x * sigmoid(u)`, where `slope` is that of `u`."""
    return t * (gate + x * (gate * (1 - gate)) * slope)


def _gelu(t: Term, y: Term, x: Term) -> Term:
    density = (x * x * -0.5)("exp") * (1 / math.sqrt(2 * math.pi))
    return t * ((x * math.sqrt(0.5))("erf") * 0.5 + 0.5 + x * density)


def _gelu_tanh(t: Term, y: Term, x: Term) -> Term:
    scale, square = math.sqrt(8 / math.pi), x * x
    gate = (x * (scale + scale * 0.044715 * square))("sigmoid")
    return _gated(t, x, gate, scale + scale * 3 * 0.044715 * square)


def _zero(t: Term, *_: Term) -> Term:
    return Term(t.builder, t.builder.zeros_like(t.node))


def _same(t: Term, *_: Term) -> Term:
    return t


def _nonzero(x: Term) -> Term:
    return x.equals(0)("where", 1, x)


_EXTREME = (lambda t, y, a, b: _share(t, y, a, b), lambda t, y, a, b: _share(t, y, b, a))

# One rule for each operand.
PARTIALS: dict[str, tuple[Rule, ...]] = {
    "cast": (_same,),
    "add": (_same, _same),
    "subtract": (_same, lambda t, *_: -t),
    "negative": (lambda t, *_: -t,),
    "multiply": (lambda t, y, a, b: t * b, lambda t, y, a, b: a * t),
    "divide": (lambda t, y, a, b: _divided(t, b), lambda t, y, a, b: -_divided(t * y, b)),
    "fma": (lambda t, y, a, b, c: t * b, lambda t, y, a, b, c: a * t, _same),
    "where": (
        _zero,
        lambda t, y, condition, a, b: condition("where", t, 0),
        lambda t, y, condition, a, b: condition("where", 0, t),
    ),
    "maximum": _EXTREME,
    "minimum": _EXTREME,
    "abs": (lambda t, y, x: (x >= 0)("where", t, -t),),
    "copysign": (lambda t, y, a, b: (a >= 0).differs(b("signbit"))("where", t, -t), _zero),
    "nextafter": (_same, _zero),
    "remainder": (_same, lambda t, y, a, b: -t * a("floor_divide", b)),
    "fmod": (_same, lambda t, y, a, b: -t * ((a - y) / b)("rint")),
    "sqrt": (lambda t, y, x: t * (0.5 / y),),
    "cbrt": (lambda t, y, x: t / (3 * y * y),),
    "hypot": (lambda t, y, a, b: t * (a / _nonzero(y)), lambda t, y, a, b: t * (b / _nonzero(y))),
    "power": (_by_base, lambda t, y, base, exponent: t * (y * _nonzero(base)("log"))),
    "exp": (lambda t, y, x: t * y,),
    "exp2": (lambda t, y, x: t * (y * math.log(2)),),
    "expm1": (lambda t, y, x: t * (y + 1),),
    "log": (lambda t, y, x: t / x,),
    "log2": (lambda t, y, x: t / (x * math.log(2)),),
    "log10": (lambda t, y, x: t / (x * math.log(10)),),
    "log1p": (lambda t, y, x: t / (x + 1),),
    "logaddexp": (
        lambda t, y, a, b: t * (_finite(a) - _finite(y))("exp"),
        lambda t, y, a, b: t * (_finite(b) - _finite(y))("exp"),
    ),
    "sin": (lambda t, y, x: t * x("cos"),),
    "cos": (lambda t, y, x: -t * x("sin"),),
    "tan": (lambda t, y, x: t * (1 + y * y),),
    "asin": (lambda t, y, x: t / ((1 - x) * (1 + x))("sqrt"),),
    "acos": (lambda t, y, x: -t / ((1 - x) * (1 + x))("sqrt"),),
    "atan": (lambda t, y, x: t / (1 + x * x),),
    "atan2": (
        lambda t, y, a, b: t * (b / (a * a + b * b)),
        lambda t, y, a, b: -t * (a / (a * a + b * b)),
    ),
    "sinh": (lambda t, y, x: t * x("cosh"),),
    "cosh": (lambda t, y, x: t * x("sinh"),),
    "tanh": (lambda t, y, x: t * ((1 - y) * (1 + y)),),
    "asinh": (lambda t, y, x: t / x("hypot", 1),),
    "acosh": (lambda t, y, x: t / ((x - 1)("sqrt") * (x + 1)("sqrt")),),
    "atanh": (lambda t, y, x: t / ((1 - x) * (1 + x)),),
    "erf": (lambda t, y, x: t * ((-(x * x))("exp") * (2 / math.sqrt(math.pi))),),
    "sigmoid": (lambda t, y, x: t * (y * (1 - y)),),
    "silu": (lambda t, y, x: _gated(t, x, x("sigmoid"), 1),),
    "gelu": (_gelu,),
    "gelu_tanh": (_gelu_tanh,),
}

# These multiply by nothing that could be infinite or NaN.
SELECTING = {"cast", "add", "subtract", "negative", "where", "maximum", "minimum", "abs"}
SELECTING |= {"copysign", "nextafter"}

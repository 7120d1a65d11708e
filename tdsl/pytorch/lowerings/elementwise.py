"""Operators on single elements."""

from __future__ import annotations

from typing import Any

import tdsl
from tdsl import Tensor
from tdsl.lang.nn.activations import gelu
from tdsl.lang.nn.operands import widened
from tdsl.pytorch.lowerings.table import lowers

_SAME_NAME = """
    abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_or
    bitwise_right_shift bitwise_xor ceil copysign cos cosh erf exp exp2 expm1 floor floor_divide
    fmax fmin fmod hypot isfinite isinf isnan log log10 log1p log2 logaddexp logical_and
    logical_not logical_or logical_xor maximum minimum nextafter reciprocal relu remainder rsqrt
    sigmoid signbit silu sin sinh sqrt tan tanh trunc where
"""
_OTHER_NAME = {
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    "bitwise_not": "bitwise_invert",
    "eq": "equal",
    "ge": "greater_equal",
    "gt": "greater",
    "le": "less_equal",
    "lt": "less",
    "mul": "multiply",
    "ne": "not_equal",
    "neg": "negative",
    "round.default": "round",
}

for _operator, _name in ({name: name for name in _SAME_NAME.split()} | _OTHER_NAME).items():
    lowers(_operator)(getattr(tdsl, _name))


lowers("gelu")(gelu)
lowers("add")(lambda x, y, alpha=1: tdsl.add(x, y, alpha=alpha))
lowers("sub")(lambda x, y, alpha=1: tdsl.subtract(x, y, alpha=alpha))


@lowers("div true_divide")
def divide(x: Any, y: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return tdsl.divide(x, y)
    if rounding_mode == "floor":
        return tdsl.floor_divide(x, y)
    excess = tdsl.fmod(x, y)
    if excess.dtype.kind in "iu":
        return tdsl.floor_divide(x - excess, y)
    return tdsl.trunc(tdsl.divide(x, y))


@lowers("pow")
def power(x: Any, y: Any) -> Tensor:
    if type(y) in (int, float) and y in (-0.5, -2) and x.dtype.kind not in "biu":
        return 1 / tdsl.pow(widened(x), -y)
    return tdsl.pow(x, y)


@lowers("ldexp")
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    if not x.element.is_float or exponent.element.is_float:
        two = tdsl.asarray(2.0, x.dtype) if x.element.is_float else 2.0
        return x * tdsl.pow(two, exponent)
    # The power may overflow where the product does not. Of three steps, only the last can round.
    y, rest, steps = x.astype(tdsl.float64), exponent.astype(tdsl.int64), []
    for _ in range(3):
        steps.append(tdsl.clip(rest, -1022, 1023))
        rest = rest - steps[-1]
    for step in reversed(steps):
        y = y * ((step + 1023) << 52).view(tdsl.float64)
    return y


@lowers("sign")
def sign(x: Tensor) -> Tensor:
    return x if x.dtype == tdsl.bool else tdsl.where(tdsl.isnan(x), 0, tdsl.sign(x))


@lowers("round.decimals")
def round_decimals(x: Tensor, *, decimals: int) -> Tensor:
    return tdsl.round(widened(x), decimals)


@lowers("clamp")
def clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else tdsl.maximum(x, low)
    return x if high is None else tdsl.minimum(x, high)


@lowers("hardtanh")
def hardtanh(x: Tensor, low: Any = -1, high: Any = 1) -> Tensor:
    return clamp(x, low, high)


@lowers("leaky_relu")
def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    return tdsl.where(x > 0, x, x * negative_slope)


@lowers("elu")
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    x = widened(x)
    return tdsl.where(x > 0, x * scale, tdsl.expm1(x * input_scale) * (alpha * scale))

"""Operators on each element."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal

import tdsl
from tdsl import Tensor
from tdsl.lang.nn import activations
from tdsl.lang.nn.operands import widened
from tdsl.onnx.errors import UnsupportedError
from tdsl.onnx.extents import literal_in
from tdsl.onnx.narrow import converted, holder_of
from tdsl.onnx.operators.table import Value, is_float, operator

_UNARY = {
    "Abs": tdsl.abs,
    "Acos": tdsl.acos,
    "Acosh": tdsl.acosh,
    "Asin": tdsl.asin,
    "Asinh": tdsl.asinh,
    "Atan": tdsl.atan,
    "Atanh": tdsl.atanh,
    "BitwiseNot": tdsl.invert,
    "Ceil": tdsl.ceil,
    "Cos": tdsl.cos,
    "Cosh": tdsl.cosh,
    "Erf": tdsl.erf,
    "Exp": tdsl.exp,
    "Expm1": tdsl.expm1,
    "Floor": tdsl.floor,
    "HardSwish": lambda x: x * tdsl.clip(x * (1 / 6) + 0.5, 0, 1),
    "Log": tdsl.log,
    "Log1p": tdsl.log1p,
    "Mish": lambda x: x * tdsl.tanh(tdsl.logaddexp(x, 0)),
    "Neg": tdsl.negative,
    "Not": tdsl.logical_not,
    "Reciprocal": tdsl.reciprocal,
    "Relu": tdsl.relu,
    "Round": tdsl.rint,
    "Sigmoid": tdsl.sigmoid,
    "Sign": tdsl.sign,
    "Sin": tdsl.sin,
    "Sinh": tdsl.sinh,
    "Softplus": lambda x: tdsl.logaddexp(x, 0),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Sqrt": tdsl.sqrt,
    "Tan": tdsl.tan,
    "Tanh": tdsl.tanh,
}
# These take two inputs, or any number.
_FOLDS = {
    "Add": tdsl.add,
    "And": tdsl.logical_and,
    "BitwiseAnd": tdsl.bitwise_and,
    "BitwiseOr": tdsl.bitwise_or,
    "BitwiseXor": tdsl.bitwise_xor,
    "Equal": tdsl.equal,
    "Greater": tdsl.greater,
    "GreaterOrEqual": tdsl.greater_equal,
    "Less": tdsl.less,
    "LessOrEqual": tdsl.less_equal,
    "Max": tdsl.maximum,
    "Min": tdsl.minimum,
    "Mul": tdsl.multiply,
    "Or": tdsl.logical_or,
    "Sub": tdsl.subtract,
    "Sum": tdsl.add,
    "Xor": tdsl.logical_xor,
}


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: tdsl.asarray(function(widened(x)), x.dtype)


def _fold(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *inputs: functools.reduce(function, inputs)


for _table, _adapt in ((_UNARY, _unary), (_FOLDS, _fold)):
    for _name, _function in _table.items():
        operator(_name)(_adapt(_function))


@operator("Identity")
def identity(x: Value) -> Value:
    return [x]


@operator("tdsl.Align")
def aligned(x: Value, y: Tensor, *, axis: int) -> Tensor:
    """Before opset 7, `y` broadcast against the axes of `x` from `axis` on."""
    return y[(..., *[None] * (x.ndim - axis % max(x.ndim, 1) - y.ndim))]


@operator("Cast")
def cast(
    x: Tensor, *, to: Any, saturate: int = 1, round_mode: Literal["up", "down", "nearest"] = "up"
) -> Any:
    return converted(x, to, saturate, round_mode)


@operator("CastLike", inputs_read=1, like=cast)
def cast_like(x: Tensor, target: Value, **options: Any) -> Any:
    return cast(x, to=target.dtype, **options)


@operator("BitCast")
def same_bits(x: Value, *, to: Any) -> Any:
    if holder_of(x.dtype) or holder_of(to):
        raise UnsupportedError(f"tdsl lacks BitCast from {x.dtype} to {to}")
    x = tdsl.asarray(x)
    return x.astype(to) if "b" in (x.dtype.kind, to.kind) else x.view(to)


@operator("Div")
def divide(a: Tensor, b: Tensor) -> Any:
    if is_float(a):
        return a / b
    # Integers truncate. In this form the correction vanishes for extents, which are not negative.
    return a // b + (((a < 0) ^ (b < 0)) & (a % b != 0))


@operator("Mod")
def remainder(a: Tensor, b: Tensor, *, fmod: int = 0) -> Any:
    return tdsl.fmod(a, b) if fmod else a % b


@operator("Pow")
def power(base: Tensor, exponent: Tensor) -> Any:
    known = literal_in(exponent) if exponent.size == 1 else None
    if known is not None and (is_float(base) or known in range(64)):
        result = base ** (known if is_float(base) else int(known))
        return result[(None,) * (exponent.ndim - base.ndim)]
    if is_float(base) or is_float(exponent):
        return (widened(base) ** widened(exponent)).astype(base.dtype)
    # A negative power of an integer truncates to 0, unless the base is 1 or -1.
    whole = base ** abs(exponent).astype(base.dtype)
    return tdsl.where((exponent < 0) & (abs(base) != 1), 0, whole)


@operator("Mean")
def mean(*inputs: Tensor) -> Any:
    return (functools.reduce(tdsl.add, map(widened, inputs)) / len(inputs)).astype(inputs[0].dtype)


@operator("Where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return tdsl.where(condition, x, y)


@operator("Clip")
def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    return tdsl.clip(x, min, max)


@operator("BitShift")
def shift(x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Any:
    return x << y if direction == "LEFT" else x >> y


@operator("IsNaN")
def is_nan(x: Tensor) -> Any:
    return tdsl.isnan(x)


@operator("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return tdsl.isneginf(x) & bool(detect_negative) | tdsl.isposinf(x) & bool(detect_positive)


@operator("Gelu", "com.microsoft.Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Any:
    return activations.gelu(x, approximate=approximate)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return tdsl.where(x < 0, (widened(x) * alpha).astype(x.dtype), x)


@operator("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return tdsl.where(x < 0, x * slope, x)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return tdsl.clip(widened(x) * alpha + beta, 0, 1).astype(x.dtype)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return tdsl.where(x < 0, (tdsl.expm1(widened(x)) * alpha).astype(x.dtype), x)


# The standard defines the next three by other operators, but only from opset 18 on.
@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Any:
    return (elu(widened(x), alpha=alpha) * gamma).astype(x.dtype)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return tdsl.where(widened(x) > alpha, x, 0)


@operator("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Any:
    wide = widened(x)
    y = tdsl.where(wide < -lambd, wide + bias, tdsl.where(wide > lambd, wide - bias, 0))
    return y.astype(x.dtype)

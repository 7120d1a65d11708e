"""Operators that take or give quantized tensors, the standard's and ONNX Runtime's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tdsl
from tdsl import Tensor
from tdsl.lang.nn.operands import per_channel
from tdsl.onnx.narrow import held
from tdsl.onnx.operators import elementwise, recurrent, reductions, windows
from tdsl.onnx.operators.quantization import (
    centered,
    dequantize,
    quantize,
    quantize_to_own_range,
    spread,
)
from tdsl.onnx.operators.table import Value, operator


@operator("MatMulInteger", "com.microsoft.MatMulInteger16")
def integer_matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Any:
    return centered(a, a_zero, -2) @ centered(b, b_zero, -1)


@operator("com.microsoft.MatMulIntegerToFloat")
def scaled_matmul(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Any:
    scale = spread(a_scale, a, -2).astype(tdsl.float32) * spread(b_scale, b, -1)
    y = integer_matmul(a, b, a_zero, b_zero).astype(tdsl.float32) * scale
    return (y if bias is None else y + bias).astype(a_scale.dtype)


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    a: Tensor, b: Tensor, scale: Tensor, zero: Tensor | None = None, bias: Tensor | None = None
) -> Any:
    codes, a_scale, a_zero = quantize_to_own_range(a)
    return scaled_matmul(codes, b, a_scale, scale, a_zero, zero, bias)


def _requantized(total: Tensor, scale: Any, y_scale: Tensor, y_zero: Value) -> Any:
    factor = scale / y_scale.astype(tdsl.float32).reshape(())
    return quantize(total.astype(tdsl.float32) * factor, tdsl.ones((), tdsl.float32), y_zero)


@operator("QLinearMatMul")
def matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Value,
) -> Any:
    scale = spread(a_scale, a, -2).astype(tdsl.float32) * spread(b_scale, b, -1)
    return _requantized(integer_matmul(a, b, a_zero, b_zero), scale, y_scale, y_zero)


@operator("com.microsoft.QGemm")
def gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Value = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    total = integer_matmul(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    total, scale = total if bias is None else total + bias, alpha * a_scale * b_scale
    if y_scale is None:
        return total.astype(tdsl.float32) * scale
    return _requantized(total, scale, y_scale, y_zero)


@operator("ConvInteger", like=windows.conv)
def integer_conv(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **options: Any
) -> Any:
    return windows.conv(centered(x, x_zero, 1), centered(w, w_zero, 0), **options)


def _in_layout(function: Callable[[Any], Any], x: Tensor, channels_last: int) -> Any:
    if not channels_last:
        return function(x)
    return tdsl.moveaxis(function(tdsl.moveaxis(x, -1, 1)), 1, -1)


@operator("QLinearConv", "com.microsoft.QLinearConv", like=windows.conv)
def conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Value,
    bias: Tensor | None = None,
    *,
    channels_last: int = 0,
    **options: Any,
) -> Any:
    def convolve(x: Tensor) -> Any:
        total = integer_conv(x, w, x_zero, w_zero, **options)
        total = total if bias is None else total + per_channel(bias, x.ndim)
        return _requantized(total, x_scale * spread(w_scale, x, 1), y_scale, y_zero)

    return _in_layout(convolve, x, channels_last)


@operator("com.microsoft.NhwcMaxPool", like=windows.max_pool)
def max_pool(x: Tensor, **options: Any) -> Any:
    return _in_layout(lambda x: windows.max_pool(x, **options), x, 1)


def _through_floats(function: Callable[..., Any], *inputs: Any) -> Any:
    """The inputs are a tensor, its scale and its zero point in turn, and then the result's two."""
    triples = len(inputs) // 3
    floats = [dequantize(*inputs[3 * k : 3 * k + 3]) for k in range(triples)]
    scale, zero = inputs[3 * triples :]
    return quantize(function(*floats), held(scale), zero, output_dtype=inputs[0].dtype)


def _unary(name: str, function: Callable[..., Any], like: Any = None) -> None:
    @operator(f"com.microsoft.QLinear{name}", like=like or function)
    def run(
        x: Tensor,
        scale: Tensor,
        zero: Tensor | None,
        y_scale: Tensor,
        y_zero: Tensor | None = None,
        *,
        channels_last: int = 0,
        **options: Any,
    ) -> Any:
        def laid_out(x: Tensor) -> Any:
            return _in_layout(lambda x: function(x, **options), x, channels_last)

        return _through_floats(laid_out, x, scale, zero, y_scale, y_zero)


def _binary(name: str, function: Callable[..., Any]) -> None:
    @operator(f"com.microsoft.QLinear{name}")
    def run(*inputs: Tensor) -> Any:
        return _through_floats(function, *[*inputs, None][:8])


def _softmax(x: Tensor, *, axis: int = -1, opset: int) -> Any:
    """Here `opset` is an attribute, which takes the place of the model's."""
    return tdsl.softmax(x, axis if opset >= 13 else tuple(range(axis % x.ndim, x.ndim)))


def _mean(x: Tensor, *, axes: Any, keepdims: int) -> Any:
    return x.mean(tuple(axes), keepdims=bool(keepdims))


_unary("AveragePool", windows.average_pool, (windows.average_pool, windows.pooled))
_unary("GlobalAveragePool", reductions.global_average_pool)
_unary("LeakyRelu", elementwise.leaky_relu)
_unary("ReduceMean", _mean)
_unary("Sigmoid", lambda x: tdsl.sigmoid(x))
_unary("Softmax", _softmax)
_binary("Add", tdsl.add)
_binary("Mul", tdsl.multiply)


@operator("com.microsoft.QLinearConcat")
def concat(scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Any:
    return _through_floats(lambda *parts: tdsl.concat(parts, axis), *inputs, scale, zero)


@operator("com.microsoft.QLinearWhere")
def where(condition: Tensor, *inputs: Tensor) -> Any:
    return _through_floats(lambda x, y: tdsl.where(condition, x, y), *inputs)


@operator("com.microsoft.DynamicQuantizeLSTM", like=recurrent.recur)
def lstm(x: Tensor, w: Tensor, r: Tensor, *rest: Any, input_forget: int = 0, **options: Any) -> Any:
    *others, w_scale, w_zero, r_scale, r_zero = rest
    products = (
        lambda k, x: dynamic_matmul(x, w[k], w_scale[k], w_zero[k]),
        lambda k, h: dynamic_matmul(h, r[k], r_scale[k], r_zero[k]),
    )
    return recurrent.long_short_term(x, products, r.shape[1], others, input_forget, options)

"""Activations as PyTorch and ONNX define them, where that differs from the exact function."""

from __future__ import annotations

from tdsl.lang.numpy import elementwise
from tdsl.lang.tracer.context import current
from tdsl.lang.tracer.tensor import Tensor

_CANCELS = -9  # below this, `1 + erf` and `1 + tanh` are 0, even in float64


def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    """Without the far tail, whose subnormals slow the next product tenfold on Intel's cores."""
    if current().is_on_host():
        x = elementwise.where(x < _CANCELS, x * 0, x)
    result: Tensor = elementwise.gelu(x, approximate=approximate)
    return result

"""Arranging the operands of layers, as ONNX's and PyTorch's operators both need."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tdsl.lang.numpy.creation import arange
from tdsl.lang.numpy.padding import pad
from tdsl.lang.tracer.primitives import arithmetic_dtype, cast
from tdsl.lang.tracer.shapes import normalize_axis
from tdsl.lang.tracer.tensor import Tensor

_COMBINERS = {
    **dict.fromkeys(("add", "sum"), np.add),
    **dict.fromkeys(("mul", "multiply", "prod"), np.multiply),
    **dict.fromkeys(("max", "amax"), np.maximum),
    **dict.fromkeys(("min", "amin"), np.minimum),
}


def widened(x: Tensor) -> Tensor:
    """An operator of several steps rounds a 16-bit float once, at its end."""
    return cast(x, arithmetic_dtype(x.element))


def along(x: Tensor, axis: int, key: Any) -> tuple[Any, ...]:
    """The subscript that applies `key` to one axis."""
    return (*[slice(None)] * normalize_axis(axis, x.ndim), key)


def per_channel(values: Tensor, rank: int, axis: int = 1) -> Tensor:
    """A vector, shaped to broadcast along one of `rank` axes."""
    return values.reshape(values.size, *[1] * (rank - 1 - axis % rank))


def coordinates(shape: Sequence[Any]) -> list[Tensor]:
    """For each axis, the position along it."""
    return [per_channel(arange(n), len(shape), axis) for axis, n in enumerate(shape)]


def pad_or_crop(
    x: Tensor, widths: Sequence[tuple[Any, Any]], value: Any = 0, mode: str = "constant"
) -> Tensor:
    """Pad the last axes. A negative width removes elements."""
    widths = [(0, 0)] * (x.ndim - len(widths)) + list(widths)
    added = [(max(before, 0), max(after, 0)) for before, after in widths]
    kept = tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in widths)
    if mode == "constant":
        return pad(x, added, constant_values=value)[kept]
    return pad(x[kept], added, mode)


def scattered(x: Tensor, key: Any, values: Any, reduction: str = "none") -> Tensor:
    """A copy of `x` with `values` put at `key`, or combined with what is there."""
    y = x.copy()
    if reduction == "none":
        y[key] = values
    else:
        _COMBINERS[reduction].at(y, key, values)
    return y

"""Resize: interpolation along one axis after another."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import tdsl
from tdsl import Tensor
from tdsl.lang.nn.operands import per_channel, widened
from tdsl.lang.tracer.shapes import normalize_axis
from tdsl.onnx.operators.table import Numbers, Value, is_float, operator

# Where output position `k` of `m` lies among the `n` inputs.
_COORDINATES: dict[str, Callable[..., Any]] = {
    "asymmetric": lambda k, n, m, scale: k / scale,
    "half_pixel": lambda k, n, m, scale: (k + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda k, n, m, scale: (k + 0.5 - m / 2) / scale + (n - 1) / 2,
    "pytorch_half_pixel": lambda k, n, m, scale: (k + 0.5) / scale - 0.5 if m > 1 else k,
    "tf_half_pixel_for_nn": lambda k, n, m, scale: (k + 0.5) / scale,
    "align_corners": lambda k, n, m, scale: k * (n - 1) / (m - 1) if m > 1 else k,
}
_ROUNDINGS: dict[str, Callable[..., Any]] = {
    "floor": tdsl.floor,
    "ceil": tdsl.ceil,
    "round_prefer_floor": lambda at: tdsl.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: tdsl.floor(at + 0.5),
}


@operator("Resize")
def resize(
    x: Tensor,
    roi: Value = None,
    scales: Numbers | None = None,
    sizes: Numbers | None = None,
    *,
    antialias: Literal[0] = 0,
    axes: Any = None,
    coordinate_transformation_mode: Literal[
        "asymmetric",
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "tf_half_pixel_for_nn",
        "align_corners",
    ] = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal[
        "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"
    ] = "round_prefer_floor",
) -> Any:
    axes = [normalize_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    targets = _targets([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    y = x if mode == "nearest" else widened(x) if is_float(x) else x.astype(tdsl.float32)
    for axis, (length, scale) in reversed(list(zip(axes, targets, strict=True))):
        if scale == 1 and length == x.shape[axis]:
            continue
        positions = tdsl.arange(length, dtype=tdsl.float64)
        at = _COORDINATES[coordinate_transformation_mode](positions, x.shape[axis], length, scale)
        if mode == "nearest":
            nearest = _ROUNDINGS[nearest_mode](at.astype(tdsl.float32))
            y = tdsl.take(y, nearest.astype(tdsl.int64), axis, mode="clip")
        else:
            y = _interpolate(
                y, at, axis, cubic_coeff_a if mode == "cubic" else None, exclude_outside
            )
    if y.dtype != x.dtype and not is_float(x):
        y = tdsl.clip(tdsl.rint(y), x.element.lowest, x.element.highest)
    return y.astype(x.dtype)


def _targets(lengths: list[Any], scales: Any, sizes: Any, policy: str) -> list[tuple[Any, Any]]:
    """The new length and the scale of each axis."""
    if not sizes:
        return [(_scaled(n, scale), scale) for n, scale in zip(lengths, scales, strict=True)]
    ratios = [m / n for n, m in zip(lengths, sizes, strict=True)]
    if policy == "stretch":
        return list(zip(sizes, ratios, strict=True))
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(math.floor(n * scale + 0.5), scale) for n in lengths]


def _scaled(length: Any, scale: Any) -> Any:
    if scale == math.floor(scale):
        return length * math.floor(scale)
    # In float32, as the scale was written: 10 * 0.7 must not fall short of 7.
    return math.floor(tdsl.float32(int(length)) * tdsl.float32(float(scale)))


def _interpolate(x: Tensor, at: Any, axis: int, cubic: float | None, exclude_outside: int) -> Any:
    terms, weights = [], []
    for offset in (0, 1) if cubic is None else (-1, 0, 1, 2):
        source = tdsl.floor(at) + offset
        distance = abs(at - source)
        if cubic is None:
            weight = 1 - distance
        elif offset in (0, 1):
            weight = ((cubic + 2) * distance - (cubic + 3)) * distance**2 + 1
        else:
            weight = cubic * (distance - 1) * (distance - 2) ** 2
        if exclude_outside:
            weight = tdsl.where((source < 0) | (source >= x.shape[axis]), 0, weight)
        weights.append(per_channel(weight.astype(x.dtype), x.ndim, axis))
        terms.append(weights[-1] * tdsl.take(x, source.astype(tdsl.int64), axis, mode="clip"))
    total = functools.reduce(tdsl.add, terms)
    return total / functools.reduce(tdsl.add, weights) if exclude_outside else total

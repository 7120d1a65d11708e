"""Resize: interpolation along one axis after another."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import tdsl
from tdsl import Tensor
from tdsl.lang.nn.operands import per_channel, widened
from tdsl.lang.tracer.shapes import integer, normalize_axis
from tdsl.lang.tracer.symbolic import is_dynamic
from tdsl.onnx.extents import numbers_in
from tdsl.onnx.operators.table import Numbers, is_float, operator

# Where output position `k` of `m` lies among the `n` inputs.
_COORDINATES: dict[str, Callable[..., Any]] = {
    "asymmetric": lambda k, n, m, scale: k / scale,
    "half_pixel": lambda k, n, m, scale: (k + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda k, n, m, scale: (k + 0.5 - m / 2) / scale + (n - 1) / 2,
    "pytorch_half_pixel": lambda k, n, m, scale: ((k + 0.5) / scale - 0.5) * (m > 1),
    "tf_half_pixel_for_nn": lambda k, n, m, scale: (k + 0.5) / scale,
    "align_corners": lambda k, n, m, scale: k * (n - 1) / tdsl.maximum(m - 1, 1),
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
    roi: Tensor | None = None,
    scales: Numbers | None = None,
    sizes: Numbers | None = None,
    *,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: Literal[
        "asymmetric",
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "tf_half_pixel_for_nn",
        "align_corners",
        "tf_crop_and_resize",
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
    is_outside: Any = False
    for k, (length, scale) in reversed(list(enumerate(targets))):
        axis, positions = axes[k], tdsl.arange(length).astype(tdsl.float64)
        n = x.shape[axis]
        if coordinate_transformation_mode == "tf_crop_and_resize":
            at = _cropped(positions, n, roi, k)
            is_outside = is_outside | per_channel((at < 0) | (at > n - 1), x.ndim, axis)
        elif integer(length) is integer(n) and not is_dynamic(scale) and scale == 1:
            continue
        else:
            at = _COORDINATES[coordinate_transformation_mode](positions, n, length, scale)
        if mode == "nearest":
            nearest = _ROUNDINGS[nearest_mode](at.astype(tdsl.float32))
            y = tdsl.take(y, nearest.astype(tdsl.int64), axis, mode="clip")
        else:
            cubic = cubic_coeff_a if mode == "cubic" else None
            stretch = max(1 / float(scale), 1) if antialias else 1
            y = _interpolate(y, at, axis, cubic, exclude_outside, stretch)
    if is_outside is not False:
        y = tdsl.where(is_outside, tdsl.asarray(extrapolation_value).astype(y.dtype), y)
    if y.dtype != x.dtype and not is_float(x):
        y = tdsl.clip(tdsl.rint(y), x.element.lowest, x.element.highest)
    return y.astype(x.dtype)


@operator("Upsample")
def upsample(
    x: Tensor, scales: Numbers, *, mode: Literal["nearest", "linear", "bilinear"] = "nearest"
) -> Any:
    """Also Resize of opset 10, which rounds positions up along an axis that shrinks."""
    options: Any = {"coordinate_transformation_mode": "asymmetric"}
    if mode != "nearest":
        return resize(x, None, scales, mode="linear", **options)
    x = resize(x, None, [min(scale, 1) for scale in scales], nearest_mode="ceil", **options)
    return resize(x, None, [max(scale, 1) for scale in scales], nearest_mode="floor", **options)


def _cropped(positions: Any, n: Any, roi: Any, k: int) -> Any:
    start, stop = (each[k].astype(tdsl.float64) * (n - 1) for each in tdsl.split(roi, 2))
    if positions.size == 1:
        return positions + (start + stop) / 2
    return start + positions * (stop - start) / (positions.size - 1)


def _targets(lengths: list[Any], scales: Any, sizes: Any, policy: str) -> list[tuple[Any, Any]]:
    """The new length and the scale of each axis."""
    if not sizes:
        return [(_scaled(n, scale), scale) for n, scale in zip(lengths, scales, strict=True)]
    ratios = [1 if integer(m) is integer(n) else m / n for n, m in zip(lengths, sizes, strict=True)]
    if policy == "stretch":
        return list(zip(sizes, ratios, strict=True))
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(math.floor(n * scale + 0.5), scale) for n in lengths]


def _scaled(length: Any, scale: Any) -> Any:
    if scale == math.floor(scale):
        return length * math.floor(scale)
    # In float32, as the scale was written: 10 * 0.7 must not fall short of 7.
    if is_dynamic(length):
        product = tdsl.asarray(length, tdsl.float32) * tdsl.float32(float(scale))
        return numbers_in(product.astype(tdsl.int64))[0]
    return math.floor(tdsl.float32(int(length)) * tdsl.float32(float(scale)))


def cubic_weight(distance: Any, a: float) -> Any:
    """Keys's kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = tdsl.where(distance < 2, a * (distance - 1) * (distance - 2) ** 2, 0)
    return tdsl.where(distance <= 1, near, far)


def _interpolate(
    x: Tensor, at: Any, axis: int, cubic: float | None, exclude_outside: int, stretch: float
) -> Any:
    """Against aliasing, the kernel may be stretched over more elements."""
    reach = math.ceil((1 if cubic is None else 2) * stretch)
    terms, weights = [], []
    for offset in range(1 - reach, reach + 1):
        source = tdsl.floor(at) + offset
        distance = abs(at - source) / stretch
        weight = tdsl.maximum(1 - distance, 0) if cubic is None else cubic_weight(distance, cubic)
        if exclude_outside:
            weight = tdsl.where((source < 0) | (source >= x.shape[axis]), 0, weight)
        weights.append(per_channel(weight.astype(x.dtype), x.ndim, axis))
        terms.append(weights[-1] * tdsl.take(x, source.astype(tdsl.int64), axis, mode="clip"))
    total = functools.reduce(tdsl.add, terms)
    return total / functools.reduce(tdsl.add, weights) if exclude_outside or stretch > 1 else total

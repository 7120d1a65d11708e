"""Fourier transforms. A last axis holds a real part, and perhaps an imaginary one."""

from __future__ import annotations

from typing import Any

import numpy as np

import tdsl
from tdsl import Tensor
from tdsl.lang.nn.operands import widened
from tdsl.lang.tracer.shapes import normalize_axis
from tdsl.onnx.operators.table import Numbers, operator


def _joined(x: Tensor) -> Any:
    x = widened(x)
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]


def _apart(z: Any, dtype: Any) -> Any:
    return tdsl.stack([z.real, z.imag] if z.dtype.kind == "c" else [z], -1).astype(dtype)


@operator("DFT")
def dft(
    x: Tensor,
    length: Numbers | None = None,
    axis: Numbers | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Any:
    if not isinstance(axis, int):  # it is an attribute before opset 20
        axis = axis[0] if axis else -2 if opset >= 20 else 1
    name = "i" * bool(inverse) + "r" * bool(onesided) + "fft"
    z = getattr(tdsl.fft, name)(_joined(x), length and length[0], normalize_axis(axis, x.ndim))
    return _apart(z, x.dtype)


@operator("STFT")
def stft(
    x: Tensor,
    step: Numbers,
    window: Tensor | None = None,
    length: Numbers | None = None,
    *,
    onesided: int = 1,
) -> Any:
    signal = _joined(x) if x.ndim == 3 else widened(x)
    width = length[0] if length else x.shape[1] if window is None else window.shape[0]
    frames = tdsl.sliding_window_view(signal, width, 1)[:, :: step[0]]
    frames = frames if window is None else frames * window
    is_half = onesided and frames.dtype.kind != "c"
    z = tdsl.fft.rfft(frames) if is_half else tdsl.fft.fft(frames)
    return _apart(z[..., : width // 2 + 1] if onesided else z, x.dtype)


@operator("MelWeightMatrix")
def mel_weights(
    bands: Numbers,
    length: Numbers,
    rate: Numbers,
    lowest: Numbers,
    highest: Numbers,
    *,
    output_datatype: Any = None,
) -> Any:
    """Triangles whose corners are evenly spaced in mel, each on a whole frequency bin."""
    low, high = (2595 * np.log10(1 + float(hertz[0]) / 700) for hertz in (lowest, highest))
    mels = low + tdsl.arange(bands[0] + 2) * ((high - low) / (bands[0] + 2))
    corners = (length[0] + 1) * 700 * (10 ** (mels / 2595) - 1) // rate[0]
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = tdsl.arange(length[0] // 2 + 1)[:, None]
    sides = tdsl.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    weights = tdsl.where(bins == peak, 1, tdsl.where((left < bins) & (bins < right), sides, 0))
    return weights.astype(output_datatype or tdsl.float32)

"""Random numbers. A node's own `seed` has gone into the model's stream of seeds."""

from __future__ import annotations

from typing import Any

import tdsl
from tdsl import Tensor
from tdsl.lang.nn.operands import widened
from tdsl.onnx.operators.table import Numbers, Value, operator


@operator("RandomNormal")
def normal(
    *,
    shape: Any,
    dtype: Any = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: Any = None,
    stream: Any,
) -> Any:
    return tdsl.random.normal(stream, shape, dtype or tdsl.float32) * scale + mean


@operator("RandomUniform")
def uniform(
    *,
    shape: Any,
    dtype: Any = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: Any = None,
    stream: Any,
) -> Any:
    return tdsl.random.uniform(stream, shape, dtype or tdsl.float32) * (high - low) + low


@operator("RandomNormalLike", inputs_read=0, like=normal)
def normal_like(x: Value, *, dtype: Any = None, **options: Any) -> Any:
    return normal(shape=x.shape, dtype=dtype or x.dtype, **options)


@operator("RandomUniformLike", inputs_read=0, like=uniform)
def uniform_like(x: Value, *, dtype: Any = None, **options: Any) -> Any:
    return uniform(shape=x.shape, dtype=dtype or x.dtype, **options)


@operator("Bernoulli")
def bernoulli(p: Tensor, *, dtype: Any = None, seed: Any = None, stream: Any) -> Any:
    return (tdsl.random.uniform(stream, p.shape, widened(p).dtype) < p).astype(dtype or p.dtype)


@operator("Multinomial")
def multinomial(
    logits: Tensor, *, dtype: Any = None, sample_size: int = 1, seed: Any = None, stream: Any
) -> Any:
    totals = tdsl.softmax(logits.astype(tdsl.float64)).cumsum(-1)[:, None]
    drawn = tdsl.random.uniform(stream, (logits.shape[0], sample_size, 1)) * totals[..., -1:]
    return (totals <= drawn).sum(-1).astype(dtype or tdsl.int32)


@operator("Dropout")
def dropout(
    x: Tensor,
    ratio: Numbers | None = None,
    training_mode: Numbers | None = None,
    *,
    seed: Any = None,
    stream: Any,
    opset: int = 12,
) -> Any:
    if not (training_mode and training_mode[0]):
        return x, tdsl.ones_like(x, bool if opset >= 10 else x.dtype)
    (dropped,) = ratio or [0.5]
    kept = tdsl.random.uniform(stream, x.shape, tdsl.float32) >= dropped
    return tdsl.where(kept, widened(x) / (1 - dropped), 0).astype(x.dtype), kept

"""ONNX Runtime's attention operators. Heads have the axes batch, head, position and feature."""

from __future__ import annotations

from typing import Any, Literal

import tdsl
from tdsl import Tensor
from tdsl.ir.expr import algebra
from tdsl.lang.nn.operands import widened
from tdsl.lang.tracer.shapes import integer
from tdsl.lang.tracer.symbolic import is_dynamic, number
from tdsl.onnx.extents import as_length, numbers_in
from tdsl.onnx.operators.quantized import scaled_matmul
from tdsl.onnx.operators.table import Absent, Value, operator


def _heads(x: Any, count: int) -> Any:
    return x.reshape(*x.shape[:2], count, x.shape[2] // count).swapaxes(1, 2)


def _merged(x: Any) -> Any:
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


def _scores(q: Any, k: Any, scale: float) -> Any:
    return widened(q) @ widened(k).mT * (scale or float(q.shape[-1]) ** -0.5)


def _visible(mask: Tensor, batch: Any, queries: Any, keys: Any) -> Any:
    """A mask has lengths, or ends and then starts, or a flag for each key or for each pair."""
    if mask.ndim == 1:
        at, bounds = tdsl.arange(keys), mask[:, None, None, None]
        return at < bounds if mask.size == batch else (at < bounds[:batch]) & (at >= bounds[batch:])
    if mask.ndim == 4:
        return mask[:, :, keys - queries : keys, :keys] > 0
    return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0


def _attend(
    q: Any,
    k: Any,
    v: Any,
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    do_rotary: Literal[0] = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: Literal[0] = 0,
) -> Any:
    scores = _scores(q, k, scale)
    batch, _, queries, keys = scores.shape
    scores = scores if bias is None else scores + bias
    if mask is not None:
        hidden = tdsl.asarray(mask_filter_value, scores.dtype)
        scores = scores + tdsl.where(_visible(mask, batch, queries, keys), 0, hidden)
    if unidirectional:
        is_past = tdsl.arange(keys) <= tdsl.arange(queries)[:, None] + (keys - queries)
        scores = tdsl.where(is_past, scores, -tdsl.inf)
    return _merged(tdsl.softmax(scores) @ widened(v)).astype(q.dtype)


def _attend_to_self(
    packed: Any, mask: Any, past: Any, bias: Any, heads: int, widths: Any, options: Any
) -> Any:
    parts = tdsl.split(packed, [widths[0], widths[0] + widths[1]] if widths else 3, -1)
    q, k, v = (_heads(each, heads) for each in parts)
    if past is not None:
        k, v = tdsl.concat([past[0], k], 2), tdsl.concat([past[1], v], 2)
    y = _attend(q, k, v, mask, bias, **options)
    return (y, tdsl.stack([k, v])) if k.shape[3] == v.shape[3] else y


@operator("com.microsoft.Attention", like=_attend)
def attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Any = None,
    **options: Any,
) -> Any:
    packed = x @ weight if bias is None else x @ weight + bias
    return _attend_to_self(packed, mask, past, score_bias, num_heads, qkv_hidden_sizes, options)


@operator("com.microsoft.QAttention", like=_attend)
def quantized_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> Any:
    packed = scaled_matmul(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _attend_to_self(packed, mask, past, None, num_heads, None, options)


@operator("com.microsoft.MultiHeadAttention", like=_attend)
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> Any:
    parts = []
    for x in (query, key, value):  # one of five axes packs several along its fourth
        if x is not None and x.ndim == 5:
            parts += [each.reshape(*x.shape[:2], -1) for each in tdsl.unstack(x, axis=3)]
        elif x is not None:
            parts.append(x)
    if bias is not None:
        biases = tdsl.split(bias, [parts[0].shape[2], 2 * parts[0].shape[2]])
        parts = [x + b if x.ndim == 3 else x for x, b in zip(parts, biases, strict=True)]
    q, k, v = (_heads(x, num_heads) if x.ndim == 3 else x for x in parts)
    if past_key is not None:
        k, v = tdsl.concat([past_key, k], 2), tdsl.concat([past_value, v], 2)
    return _attend(q, k, v, mask, score_bias, **options), k, v


def _rotated(x: Any, positions: Any, cosines: Any, sines: Any, interleaved: int) -> Any:
    cos, sin = (widened(table[positions])[:, None] for table in (cosines, sines))
    half = cos.shape[-1]
    a, b = (
        x[..., k : 2 * half : 2] if interleaved else x[..., k * half :][..., :half] for k in (0, 1)
    )
    pairs = tdsl.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    turned = pairs.reshape(*x.shape[:-1], 2 * half).astype(x.dtype)
    return turned if x.shape[-1] == 2 * half else tdsl.concat([turned, x[..., 2 * half :]], -1)


@operator("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,  # the tables have it already
) -> Any:
    half = rotary_embedding_dim // 2 or cosines.shape[1]
    heads = x if x.ndim == 4 else _heads(x, num_heads or x.shape[2] // (2 * half))
    if positions.ndim < 2:
        positions = positions.reshape(1, 1) + tdsl.arange(heads.shape[2])
    y = _rotated(heads, positions, cosines[:, :half], sines[:, :half], interleaved)
    return y if x.ndim == 4 else _merged(y)


def _cached(past: Any, new: Any, starts: Any, length: Any) -> Any:
    """For each sequence: its past, then from its own start the new rows, and then zeros."""
    at = tdsl.arange(length)[:, None] - starts[:, None, None, None]
    rows = tdsl.take_along_axis(new, tdsl.clip(at, 0, new.shape[2] - 1), 2)
    old = 0 if past is None else tdsl.pad(past, {2: (0, length - past.shape[2])})
    return tdsl.where(at < 0, old, tdsl.where(at < new.shape[2], rows, 0))


@operator("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    lasts: Tensor,
    total: Value,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    positions: Tensor | None = None,
    score_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    key_scale: Absent = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[1] = 1,
    do_rotary: int = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> Any:
    """`lasts` has the position of each sequence's last token, and `total` the longest's length."""
    if key is None or value is None:
        packed = _heads(query, num_heads + 2 * kv_num_heads)
        q, k, v = tdsl.split(packed, [num_heads, num_heads + kv_num_heads], 1)
    else:
        q, k, v = _heads(query, num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    (batch, _, queries, depth), lasts = q.shape, lasts.reshape(q.shape[0])
    starts = tdsl.maximum(lasts + 1 - queries, 0)  # a first prompt may be padded at its end
    own = starts[:, None] + tdsl.arange(queries)
    if do_rotary:
        at = own if positions is None else positions
        q, k = (_rotated(x, at, cosines, sines, rotary_interleaved) for x in (q, k))
    length, room = numbers_in(total)[0], 0 if past_key is None else past_key.shape[2]
    if is_dynamic(length):
        length = number(algebra.maximum(integer(as_length(length)), integer(room)))
    else:
        length = max(length, room)
    k, v = _cached(past_key, k, starts, length), _cached(past_value, v, starts, length)
    # The heads that share a key are an axis of their own, along which the keys broadcast.
    shape = batch, kv_num_heads, num_heads // kv_num_heads, queries
    scores = _scores(q.reshape(*shape, depth), k[:, :, None], scale)
    scores = softcap * tdsl.tanh(scores / softcap) if softcap else scores
    if score_bias is not None:
        bias = tdsl.broadcast_to(score_bias, (batch, num_heads, *score_bias.shape[2:]))
        bias = tdsl.pad(bias, {3: (0, length - bias.shape[3])})
        scores = scores + bias.reshape(scores.shape)
    back = tdsl.minimum(own, lasts[:, None])[:, None, None, :, None] - tdsl.arange(length)
    is_seen = (back >= 0) & (back < local_window_size) if local_window_size > 0 else back >= 0
    scores = tdsl.where(is_seen, scores, -tdsl.inf)
    if sinks is None and smooth_softmax != 1:
        weights = tdsl.softmax(scores)
    else:  # one more score, which weighs no value
        sink = 0 if sinks is None else widened(sinks).reshape(*shape[1:3], 1, 1)
        peak = tdsl.maximum(scores.max(-1, keepdims=True), sink)
        weights = tdsl.exp(scores - peak)
        weights = weights / (weights.sum(-1, keepdims=True) + tdsl.exp(sink - peak))
    y = (weights @ widened(v)[:, :, None]).reshape(batch, num_heads, queries, v.shape[3])
    return _merged(y).astype(query.dtype), k, v

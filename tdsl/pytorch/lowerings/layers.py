"""Normalization, attention and losses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tdsl
from tdsl import Tensor
from tdsl.lang.nn import activations, normalization
from tdsl.lang.nn.operands import widened
from tdsl.lang.tracer.context import add_check
from tdsl.pytorch.lowerings.reductions import safe_exponentials
from tdsl.pytorch.lowerings.table import lowers

_KEY_PADDING_MASK = 1  # the `mask_type` of a mask with a row for each batch
_MEAN, _SUM = 1, 2  # the `reduction` of a loss


class ProbabilityError(tdsl.Error, RuntimeError):
    """A value is not between 0 and 1. Eager mode raises a RuntimeError."""


@lowers("binary_cross_entropy")
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    """PyTorch's decomposition leaves out the checks."""
    x, target = widened(x), widened(target)
    for name, values in ("input", x), ("target", target):
        failed = ~((values >= 0) & (values <= 1)).all()
        message = f"all elements of {name} should be between 0 and 1"
        add_check(failed.node, ProbabilityError, message)
    against, towards = (tdsl.maximum(each, -100) for each in (tdsl.log1p(-x), tdsl.log(x)))
    loss = (target - 1) * against - target * towards
    loss = loss if weight is None else loss * weight
    return loss.mean() if reduction == _MEAN else loss.sum() if reduction == _SUM else loss


@lowers("native_layer_norm")
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    return normalization.standardize(x, tuple(range(-len(shape), 0)), eps, weight, bias)


@lowers("_native_batch_norm_legit_no_training")
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    y = normalization.batch_norm(x, mean, variance, eps, weight, bias)
    return y, tdsl.zeros(0), tdsl.zeros(0)


def _for_each_query_head(x: Tensor, query: Tensor) -> Tensor:
    sharing = query.shape[1] // x.shape[1]
    return widened(x if sharing == 1 else tdsl.repeat(x, sharing, axis=1))


def _scale(query: Tensor, scale: float | None) -> Any:
    return 1 / query.shape[-1] ** 0.5 if scale is None else scale


def _scores(query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: Any) -> Tensor:
    scores = widened(query) @ _for_each_query_head(key, query).mT * _scale(query, scale)
    if is_causal:
        rows, columns = map(tdsl.arange, scores.shape[-2:])
        scores = tdsl.where(columns <= rows[:, None], scores, -math.inf)
    return scores if mask is None else scores + mask


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,  # PyTorch picks another operator unless this is 0
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    weights, total, peak = safe_exponentials(_scores(query, key, is_causal, attn_mask, scale), -1)
    return weights @ _for_each_query_head(value, query) / total, (peak + tdsl.log(total))[..., 0]


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    def for_each_key_head(x: Tensor) -> Tensor:
        batch, heads = key.shape[:2]
        return x.reshape(batch, heads, x.shape[1] // heads, *x.shape[2:]).sum(axis=2)

    gradient = widened(gradient)
    weights = tdsl.exp(_scores(query, key, is_causal, attn_mask, scale) - logsumexp[..., None])
    of_weights = gradient @ _for_each_query_head(value, query).mT
    expected = (gradient * output).sum(axis=-1, keepdims=True)
    of_scores = weights * (of_weights - expected) * _scale(query, scale)
    return (
        of_scores @ _for_each_query_head(key, query),
        for_each_key_head(of_scores.mT @ widened(query)),
        for_each_key_head(weights.mT @ gradient),
    )


@lowers("_native_multi_head_attention")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    output_weight: Tensor,
    output_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """What `nn.MultiheadAttention` calls for inference. Whatever is not 0 in the mask hides."""

    def projected(x: Tensor, part: int) -> Tensor:
        rows = slice(part * width, (part + 1) * width)
        y = widened(x) @ weight[rows].T + bias[rows]
        return y.reshape(*x.shape[:2], heads, width // heads).swapaxes(1, 2)

    hiding = None if mask is None else tdsl.where(mask != 0, -math.inf, 0)
    if hiding is not None and mask_type == _KEY_PADDING_MASK:
        hiding = hiding[:, None, None]
    weights = tdsl.softmax(_scores(projected(query, 0), projected(key, 1), False, hiding, None))
    y = (weights @ projected(value, 2)).swapaxes(1, 2).reshape(query.shape)
    reported = weights.mean(axis=1) if average_weights else weights
    return y @ output_weight.T + output_bias, reported if need_weights else tdsl.zeros(0)


@lowers("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """What `nn.TransformerEncoderLayer` calls for inference."""
    projections, (use_gelu, norm_first, eps), norms = rest[:4], rest[4:7], rest[7:11]
    weight1, bias1, weight2, bias2 = rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]
    activation = activations.gelu if use_gelu else tdsl.relu

    def attend(x: Tensor) -> Tensor:
        arguments: tuple[Any, ...] = (*projections, mask, False, False, mask_type)
        return multi_head_attention(x, x, x, width, heads, *arguments)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return activation(x @ weight1.T + bias1) @ weight2.T + bias2

    for block, (scale, shift) in (attend, norms[:2]), (feed_forward, norms[2:]):
        if norm_first:
            x = x + block(layer_norm(x, [width], scale, shift, eps)[0])
        else:
            x = layer_norm(x + block(x), [width], scale, shift, eps)[0]
    return x

"""Which of PyTorch's decompositions bring a graph down to the operators in the table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._prims_common import suggest_memory_format
from torch.fx import GraphModule
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_flatten

from tdsl.pytorch.lowerings.table import lowering_of
from tdsl.pytorch.tensors import inverse, memory_order

aten = torch.ops.aten

# These are in core ATen, or outside it with no default decomposition.
_FURTHER = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update
    _batch_norm_with_update_functional _native_batch_norm_legit _native_batch_norm_legit_functional
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    addmv batch_norm_backward dist grid_sampler_2d
    linalg_vector_norm narrow_copy native_batch_norm native_group_norm new_empty_strided
    permute_copy tril_indices triu_indices unbind_copy upsample_bicubic2d upsample_bilinear2d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d view_copy
"""
# Eager mode lays out their results otherwise than their decompositions do.
_CONTIGUOUS = "baddbmm log_sigmoid_forward nll_loss2d_forward"
_KEEP_CHANNELS_LAST = """
    _native_batch_norm_legit _native_batch_norm_legit_functional channel_shuffle max_unpool2d
    native_batch_norm
"""


def _laid_out(function: Callable[..., Any], keeps_format: bool) -> Callable[..., Any]:
    def decomposition(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        layout = suggest_memory_format(x) if keeps_format else torch.contiguous_format
        (first, *others), structure = tree_flatten(function(x, *args, **kwargs))
        return structure.unflatten([first.contiguous(memory_format=layout), *others])

    return decomposition


def _batch_norm(x: torch.Tensor, *args: Any) -> Any:
    """It has a lowering, whose result PyTorch would lay out as the input."""
    dense = x.contiguous(memory_format=suggest_memory_format(x))
    return NotImplemented if dense is x else aten._native_batch_norm_legit_no_training(dense, *args)


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Only the mask is left to PyTorch, which draws it just as in eager mode."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    mask = aten.bernoulli.p(torch.empty_like(x, dtype=torch.bool), 1 - p)
    return x * mask * (0.0 if p == 1 else 1 / (1 - p)), mask


def _bernoulli(x: torch.Tensor, p: float, **options: Any) -> Any:
    """This stands for `x.bernoulli_(p)`, which draws in the order of memory."""
    order = memory_order(x)
    if list(order) == sorted(order):
        return NotImplemented
    return aten.bernoulli.p(x.permute(order), p, **options).permute(inverse(order))


def mark_fresh_draws(module: GraphModule) -> None:
    """`torch.bernoulli(x, p)` becomes the same operator, but draws in row-major order."""
    for node in module.graph.nodes:
        is_draw = node.target in (torch.bernoulli, "bernoulli", aten.bernoulli, aten.bernoulli.p)
        if is_draw and node.op.startswith("call") and node.all_input_nodes:
            x = node.all_input_nodes[0]
            with module.graph.inserting_before(node):
                node.replace_input_with(x, module.graph.call_method("contiguous", (x,)))
            module.recompile()


def keep_meta_attention(module: GraphModule) -> None:
    """On meta tensors PyTorch would spell it out, and the plan would not be that of real ones."""
    for node in module.graph.nodes:
        if node.target is scaled_dot_product_attention:
            node.target = _attention
            module.recompile()


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    is_usual = query.ndim == key.ndim == value.ndim == 4 and not dropout_p
    if not (query.is_meta and is_usual and key.shape == value.shape and len(query) == len(key)):
        return scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, **options
        )
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    return aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=options.get("scale")
    )[0]


def _angle(x: torch.Tensor) -> Any:
    """Of complex numbers, eager mode's is contiguous."""
    return (
        aten.angle(x.contiguous()) if x.is_complex() and not x.is_contiguous() else NotImplemented
    )


def _roll(x: torch.Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> torch.Tensor:
    """As eager mode does it, which decides the strides."""
    if x.numel() == 0:
        return x.clone()
    if not dims:
        return _roll(x.contiguous().view(-1), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        start = -shift % x.shape[dim]
        x = torch.cat([x.narrow(dim, start, x.shape[dim] - start), x.narrow(dim, 0, start)], dim)
    return x


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = dict(core_aten_decompositions())
    table |= get_decompositions([getattr(aten, name) for name in _FURTHER.split()])
    # A decomposed random operator would draw other numbers from the same seed.
    kept = {
        operator: function
        for operator, function in table.items()
        if lowering_of(operator) is None and torch.Tag.nondeterministic_seeded not in operator.tags
    }
    for name in f"{_CONTIGUOUS} {_KEEP_CHANNELS_LAST}".split():
        for operator in get_decompositions([getattr(aten, name)]).keys() & kept.keys():
            kept[operator] = _laid_out(kept[operator], name not in _CONTIGUOUS.split())
    return kept | {
        aten.native_dropout.default: _dropout,
        aten._native_batch_norm_legit_no_training.default: _batch_norm,
        aten.angle.default: _angle,
        aten.bernoulli.p: _bernoulli,
        aten.roll.default: _roll,
    }

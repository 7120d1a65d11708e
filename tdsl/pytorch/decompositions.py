"""Which of PyTorch's decompositions bring a graph down to the operators in the table."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from tdsl.pytorch.lowerings.table import lowering_of

aten = torch.ops.aten

# These are in core ATen, or outside it with no default decomposition.
_FURTHER = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update
    _batch_norm_with_update_functional _native_batch_norm_legit _native_batch_norm_legit_functional
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    addmv batch_norm_backward dist grid_sampler_2d ldexp
    linalg_vector_norm narrow_copy native_batch_norm native_group_norm new_empty_strided
    permute_copy tril_indices triu_indices unbind_copy upsample_bicubic2d upsample_bilinear2d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d view_copy
"""


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Only the mask is left to PyTorch, which draws it just as in eager mode."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    mask = aten.bernoulli.p(torch.empty_like(x, dtype=torch.bool), 1 - p)
    return x * mask * (0.0 if p == 1 else 1 / (1 - p)), mask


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
    return kept | {aten.native_dropout.default: _dropout}

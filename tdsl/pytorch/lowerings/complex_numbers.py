"""Complex tensors. A trace holds their values, whatever bits a lazy `conj` sets in PyTorch."""

from __future__ import annotations

import tdsl
from tdsl import Tensor
from tdsl.lang.tracer.primitives import from_parts
from tdsl.pytorch.lowerings.table import lowers

# The operators whose lowerings hold for complex numbers too. Any other is left to PyTorch.
_TAKE_COMPLEX = frozenset(
    """
    _conj _conj_physical angle complex conj_physical polar view_as_complex view_as_real
    abs acos acosh add asin asinh atan atanh cos cosh div eq exp expm1 isfinite isinf isnan log
    log10 log1p log2 mul ne neg reciprocal sin sinh sqrt sub tan tanh true_divide where
    addmm bmm cumprod cumsum mean mm prod sum
    _to_copy _unsafe_view alias broadcast_in_dim cat clone constant_pad_nd convert_element_type copy
    detach diagonal empty empty_permuted empty_strided expand fill flip full full_like gather
    index index_select lift_fresh lift_fresh_copy permute repeat rev scalar_tensor select
    select_scatter slice slice_scatter split_with_sizes squeeze sym_numel sym_size tril triu unfold
    unsqueeze view view_of
    _fft_c2c _fft_c2r _fft_r2c _linalg_det _linalg_slogdet _linalg_solve_ex linalg_cholesky_ex
    linalg_inv_ex
    """.split()  # noqa: SIM905
)


def takes_complex(operator: str) -> bool:
    return operator != "aten.view.dtype" and operator.split(".")[1] in _TAKE_COMPLEX


lowers("_conj _conj_physical conj_physical")(tdsl.conj)
lowers("_neg_view")(tdsl.negative)
lowers("complex")(from_parts)
lowers("polar")(lambda size, angle: from_parts(size * tdsl.cos(angle), size * tdsl.sin(angle)))
lowers("view_as_complex")(lambda x: from_parts(x[..., 0], x[..., 1]))
lowers("view_as_real")(lambda z: tdsl.stack([z.real, z.imag], -1))


@lowers("angle")
def angle(x: Tensor) -> Tensor:
    """Of a real number, -0 counts as positive."""
    return tdsl.angle(x if x.element.is_complex else x + 0.0)

"""A slice of PyTorch's own operator samples. `python -m tests.pytorch.opinfo` runs them all."""

import pytest
import torch

from tests.pytorch.opinfo import OPERATORS, check, samples_of

FORWARD = {
    torch.float32: """
        addbmm arange as_strided bucketize cat cdist constant_pad_nd cumsum diagonal_scatter
        index_reduce.amax masked_scatter max.reduction_with_dim scatter_reduce.mean sign unfold
        var_mean nn.functional.elu
    """,
    torch.int32: "div.trunc_rounding pow clamp gather",
    torch.bfloat16: "add addmm softmax",
}
BACKWARD = """
    index_select adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d conv1d conv_transpose2d
    max_pool2d scaled_dot_product_attention
"""


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for dtype, names in FORWARD.items() for name in names.split()]
)
def test_values(name, dtype):
    for sample in samples_of(name, dtype, 2):
        check(name, sample)


@pytest.mark.parametrize("name", BACKWARD.split())
def test_gradients(name):
    name = name if name in OPERATORS else f"nn.functional.{name}"
    samples = samples_of(name, torch.float64, gradients=True)
    check(name, [each for each in samples if not each.kwargs.get("dropout_p")][-1])


@pytest.mark.parametrize("name", ["baddbmm", "channel_shuffle", "max_unpool2d", "nll_loss"])
def test_strides_for_permuted_inputs(name):
    name = name if name in OPERATORS else f"nn.functional.{name}"
    (sample,) = samples_of(name, torch.float32, 1, with_axes=True)
    check(name, sample, layout="permuted")


@pytest.mark.parametrize("layout", ["gaps", "permuted"])
@pytest.mark.parametrize("name", ["angle", "div.no_rounding_mode", "fft.fft2", "pinverse"])
def test_complex_numbers_that_are_not_contiguous(name, layout):
    (sample,) = samples_of(name, torch.complex64, 1, with_axes=True)
    check(name, sample, layout=layout)

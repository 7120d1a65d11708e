"""Sorts, FFTs, factorizations and complex numbers: generated if small, and called if not."""

import pytest
import torch
from torch.testing import assert_close

from tdsl.pytorch import FallbackWarning, record_programs


def whole(function, **settings):
    return torch.compile(
        function, backend="tdsl", fullgraph=True, options={"fallback": False}, **settings
    )


def routines(x):
    definite = x @ x.mT + torch.eye(x.shape[-1])
    return (
        *(x.round().sort(descending=True), x.topk(x.shape[-1] // 4)),
        torch.fft.irfft(torch.fft.rfft(x, norm="ortho") * 1j, x.shape[-1]),
        *(torch.linalg.cholesky(definite), torch.linalg.solve(definite, x[..., 0])),
    )


@pytest.mark.parametrize(("side", "calls"), [(4, 0), (40, 6)])
def test_small_ones_are_generated(side, calls):
    x = torch.randn(3, side, side, dtype=torch.float64).mT
    with record_programs() as programs:
        assert_close(whole(routines)(x), routines(x))
    names = [name for program in programs for name in program.library_calls]
    assert len(names) == calls
    assert all(name.startswith("torch.ops.aten.") for name in names)


def test_dynamic_sizes_and_gradients():
    def function(x):
        spectrum = torch.fft.rfft(x.flip(-1).topk(x.shape[-1] - 1).values)
        return (spectrum.conj() * 2j).imag.sum() + torch.linalg.svdvals(x).sum()

    compiled = whole(function, dynamic=True)
    for shape in (5, 7), (6, 50):
        x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        pair = [(y := each(x), *torch.autograd.grad(y, x)) for each in (compiled, function)]
        assert_close(*pair)


def test_a_failed_factorization_is_reported_as_in_eager_mode():
    x = torch.eye(3).repeat(3, 1, 1)
    x[1, 1, 1], x[2, 2, 2] = 0, -1

    def infos(x):
        return torch.linalg.inv_ex(x).info, torch.linalg.cholesky_ex(x).info

    assert_close(whole(infos)(x), infos(x))
    with pytest.raises(torch.linalg.LinAlgError, match="Batch element 1"):
        whole(lambda x: torch.linalg.inv(x) + 1)(x)


def test_lazily_conjugated_inputs_and_gradients():
    def function(z, y):
        return z * z.conj().exp() + y

    z, seed = torch.randn(4, 3, dtype=torch.complex64, requires_grad=True), torch.randn(4, 3) * 1j
    results = [each(z.conj(), z.conj().imag) for each in (whole(function), function)]
    assert_close(*[(y, *torch.autograd.grad(y, z, seed.conj())) for y in results])


def test_a_modeled_device_leaves_them_to_pytorch():
    def function(x):
        return torch.fft.fft(x.exp().sort().values).abs()

    x, options = torch.randn(4, 40), {"device": "wormhole_n150"}
    with pytest.warns(FallbackWarning, match=r"aten\.sort.*complex64"):
        assert_close(torch.compile(function, backend="tdsl", options=options)(x), function(x))

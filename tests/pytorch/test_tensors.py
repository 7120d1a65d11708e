"""Ops called on torch tensors."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tdsl


@tdsl.op
def scaled(x, factor):
    return {"each": x * factor, "largest": x.max()}


@tdsl.op
def increment(x):
    x += 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16])
def test_tensors_give_tensors(dtype):
    x = (torch.randn(6, 8) * 9).to(dtype)[1:, ::2].T
    assert_close(scaled(x, 3), {"each": x * 3, "largest": x.max()}, rtol=0, atol=0)


def test_one_tensor_among_arrays_is_enough():
    assert_close(tdsl.add(np.ones(3, np.float32), torch.ones(3)), torch.full((3,), 2.0))


def test_writes_reach_the_tensor_and_autograd_notices():
    x, out = torch.ones(4, requires_grad=True), torch.zeros(4)
    for write in increment, lambda saved: tdsl.exp(torch.zeros(4), out=saved):
        y = (x * out).sum()
        write(out)
        assert_close(out, torch.ones(4))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.backward()


def test_a_gradient_is_never_dropped_silently():
    x = torch.ones(3, requires_grad=True)
    assert_close(torch.autograd.grad(scaled(x, 2)["each"].sum(), x)[0], torch.full((3,), 2.0))
    with torch.no_grad():
        assert_close(scaled(x, 2)["each"], x * 2)


@pytest.mark.parametrize("x", [torch.ones(2, device="meta"), torch.ones(2).to_sparse()])
def test_unreadable_tensors_are_refused(x):
    with pytest.raises(tdsl.Error, match="scaled: x"):
        scaled(x, 2)


def test_complex_tensors():
    z = torch.arange(3) * (1 + 2j)
    for x in (z, z.conj()):
        assert_close(scaled(x, 2)["each"], x * 2)

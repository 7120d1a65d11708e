"""Ops on tensors that require gradients, against PyTorch's own autograd."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tdsl


def leaves(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, dtype=dtype, generator=generator, requires_grad=True) for s in shapes]


def gradients(loss, inputs):
    return torch.autograd.grad(loss, inputs)


def test_an_op_between_other_layers():
    @tdsl.op
    def layer(x, w, scale):
        y = np.tanh(x @ w) * scale
        return {"y": y, "unused": y * y, "best": y.argmax(1)}

    for rows, scale in ((3, 0.5), (7, 2.0)):
        x, w = leaves((rows, 4), (4, 2))
        found = layer(x.exp(), w, scale)
        assert not found["best"].requires_grad
        expected = gradients(((x.exp() @ w).tanh() * scale).sin().sum(), (x, w))
        assert_close(gradients(found["y"].sin().sum(), (x, w)), expected)
        assert not layer(x.detach(), w.detach(), scale)["y"].requires_grad


def test_second_derivatives_and_complex_numbers():
    op = tdsl.op(lambda z: np.exp(z) * np.abs(z))
    (z,) = leaves(3, dtype=torch.complex128)
    assert torch.autograd.gradcheck(op, (z,), check_undefined_grad=False)
    assert torch.autograd.gradgradcheck(tdsl.op(lambda x: x.cumsum() ** 3), leaves(3))


def test_the_parameters_and_state_of_a_module():
    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.rng = torch.nn.Parameter(torch.ones(3)), np.random.default_rng(0)

        @tdsl.op
        def forward(self, x):
            return x * self.weight * self.rng.random(3, np.float32)

    module = Scale()
    y = module(torch.ones(3))
    y.sum().backward()
    assert_close(module.weight.grad, y.detach())


def test_a_custom_rule_and_a_stopped_gradient():
    rounded = tdsl.custom_vjp(lambda x: np.round(x))
    rounded.defvjp(lambda x: (rounded(x), None), lambda _, g: (g,))
    (x,) = leaves(3)
    y = tdsl.op(lambda x: rounded(x) * tdsl.stop_gradient(x))(x)
    assert_close(gradients(y.sum(), x)[0], x.detach())


def test_what_autograd_could_not_follow_is_refused():
    @tdsl.op
    def double_into(target, x):
        target[...] = 2 * x

    (x,) = leaves(3)
    target = torch.zeros(3, dtype=x.dtype)
    for args in ((target, x), (x, target)):
        with pytest.raises(tdsl.WriteError, match="updates target in place"):
            double_into(*args)
    with pytest.raises(tdsl.WriteError, match="out="):
        tdsl.op(np.sin)(x, out=target)
    assert not target.any()
    y = tdsl.multiply(x, target)
    target += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()

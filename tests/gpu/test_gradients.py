"""A gradient on the GPU, through a loop, a gather and a product."""

import numpy as np
import pytest

import tdsl

pytestmark = pytest.mark.usefixtures("gpu")


def test_a_gradient_matches_the_hosts():
    def loss(w, x, rows):
        h = x[rows] @ w
        for _ in range(17):
            h = np.sin(h)
        return tdsl.log_softmax(h)[:, 0].sum()

    rng = np.random.default_rng(0)
    args = rng.random((3, 4), np.float32), rng.random((5, 3), np.float32), np.array([4, 1, 4])
    found = tdsl.grad(loss, (0, 1), device="cuda")(*args)
    for actual, expected in zip(found, tdsl.grad(loss, (0, 1))(*args), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-6)

"""What is stored and what is computed again: work, code and memory all stay bounded."""

import numpy as np
import pytest

import tdsl


@pytest.mark.parametrize("mode", ["raise", "wrap", "clip"])
def test_chained_gathers_compile_in_linear_size(mode):
    def size(steps):
        def chase(j):
            for _ in range(steps):
                j = np.take(j, j, mode=mode)
            return j

        j = np.random.default_rng(0).integers(0, 1000, 1000)
        program = tdsl.op(chase).compile(j)
        np.testing.assert_array_equal(program(j), chase(j))
        return len(program.ir("fused"))

    assert size(12) < 3 * size(6)


@pytest.mark.parametrize(
    "function",
    [lambda x, i: np.exp(np.sin(x))[i], lambda x, i: np.tile(np.exp(np.sin(x)), 2000)],
    ids=["gather", "tile"],
)
def test_a_table_is_computed_once(function):
    x, i = np.linspace(0, 1, 50), np.arange(100_000) % 50
    program = tdsl.op(function).compile(x, i)
    np.testing.assert_allclose(program(x, i), function(x, i), rtol=1e-14)
    (line,) = [each for each in program.ir("staged").splitlines() if "exp(" in each]
    assert line.endswith("[i0] = exp(sin(x[i0]))")


def test_a_few_elements_of_a_large_table_are_computed_alone():
    x, i = np.linspace(0, 1, 100_000), np.arange(50)
    assert tdsl.op(lambda x, i: np.exp(np.sin(x))[i]).compile(x, i).estimate().flops < len(x)


def test_a_long_sum_holds_few_of_its_terms():
    def total(x):
        s = 0
        for i in range(30):
            s = s + np.cumsum(x + i, 0)
        return s

    x = np.ones((2000, 500))
    program = tdsl.op(total).compile(x)
    np.testing.assert_array_equal(program(x), total(x))
    assert len(program._compilation.after("loops")[0].temporaries) <= 6
    assert max(kernel.local_bytes for kernel in program.kernels) < 3 * x.nbytes


def test_a_computed_matrix_times_its_transpose_is_stored_once_and_mirrored():
    x = np.random.default_rng(0).normal(size=(300, 200))
    program = tdsl.op(lambda x: np.cov(x.T)).compile(x)
    np.testing.assert_allclose(program(x), np.cov(x.T), atol=1e-13)
    assert program.ir("mirror_symmetric") != program.ir("gather_operands")

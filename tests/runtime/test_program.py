"""Compiling ahead of a call, from specs or arrays."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tdsl
from tdsl import TensorSpec


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def test_output_specs_need_no_machine_code():
    f = tdsl.op(lambda a, b: (a @ b, a[1:].argmax(1), a.reshape(-1)))
    product, positions, flat = f.output_specs(TensorSpec(("m", "k"), "f4"), np.ones((5, 7)))
    assert product == TensorSpec(("m", 7), "float64")
    assert positions == TensorSpec(("m - 1",), "int64")
    assert flat == TensorSpec(("5 * m",), "float32")
    assert f.cache_info().compiles == 0


def test_compile_and_call_share_their_code():
    f, x = tdsl.op(softmax), np.random.default_rng(0).random((5, 9))
    program = f.compile(x)
    assert_allclose(f(x), softmax(x))
    assert_array_equal(program(x), f(x))
    assert f.compile(x[:4]).output_specs == (TensorSpec((4, 9), "float64"),)
    assert f.cache_info().compiles == 1


def test_a_program_takes_what_its_specs_allow():
    rows = TensorSpec(("rows", 3), "int32")
    program = tdsl.op(lambda a, b, n: a * n + b).compile(rows, rows, 2)
    for n in (0, 1, 7, 5000):
        x = np.arange(3 * n, dtype=np.int32).reshape(n, 3)
        assert_array_equal(program(x, x, n), x * n + x)
    with pytest.raises(tdsl.ShapeError, match=r"b has shape \(1, 3\).*rows = 5000"):
        program(x, x[:1], 2)
    with pytest.raises(tdsl.ShapeError, match=r"a has shape \(5000, 2\)"):
        program(x[:, :2], x[:, :2], 2)
    with pytest.raises(tdsl.DTypeError, match="int64"):
        program(x, x.astype(np.int64), 2)


def test_stages_are_deterministic():
    spec = TensorSpec(("rows", 100), "float32")
    first, second = (tdsl.op(softmax).compile(spec) for _ in range(2))
    assert len(first.stages) == 9
    for stage in first.stages:
        assert first.ir(stage) == second.ir(stage) != ""
    assert "broadcast" in first.ir("legalized") and "broadcast" not in first.ir("promoted")
    assert len(first.kernels) == 1
    with pytest.raises(ValueError, match="choose from traced"):
        first.ir("optimized")


def test_a_modeled_device_is_run_by_the_hosts_threads():
    x = np.random.default_rng(0).random((300, 70), np.float32)
    program = tdsl.op(softmax, device="wormhole_n150").compile(x)
    assert len(program.kernels[0].work) > 2
    assert_allclose(program(x), softmax(x), rtol=1e-5)

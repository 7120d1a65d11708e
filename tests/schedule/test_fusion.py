"""What fuses, what it allocates, and how often it compiles."""

import tracemalloc

import numpy as np
import pytest

import tdsl
from benchmarks import demo
from benchmarks.workloads import WORKLOADS, row_softmax


def program_of(name, **options):
    specs = [tdsl.TensorSpec(*each) for each in WORKLOADS[name].args]
    return tdsl.op(WORKLOADS[name].build(tdsl), **options).compile(*specs)


@pytest.mark.parametrize("device", ["cpu", "wormhole_n150"])
@pytest.mark.parametrize("name", ["softmax", "layer_norm", "linear_gelu", "bias_gelu"])
def test_one_kernel(name, device):
    assert len(program_of(name, device=device).kernels) == 1


def test_attention_never_holds_its_scores():
    spec = tdsl.TensorSpec((1, 8192, 64), "float32")
    (kernel,) = tdsl.op(WORKLOADS["attention"].build(tdsl)).compile(spec, spec, spec).kernels
    assert kernel.local_bytes < 8192 * 8192 * 4 // 32


def test_softmax_allocates_only_its_output():
    softmax, x = tdsl.op(lambda x: row_softmax(tdsl, x)), np.ones((2048, 1000), "float32")
    softmax(x[:1024])
    tracemalloc.start()
    softmax(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.nbytes <= peak < 1.1 * x.nbytes
    program = softmax.compile(x)  # tracemalloc does not see temporaries and scratch
    assert not program._compilation.after("loops")[0].temporaries
    assert program.kernels[0].local_bytes < x.nbytes // 16


def test_new_sizes_reuse_kernels():
    softmax, generator = tdsl.op(lambda x: row_softmax(tdsl, x)), np.random.default_rng(0)
    for shape in generator.integers(64, 1500, (60, 2)):
        x = generator.standard_normal(shape, "float32")
        np.testing.assert_allclose(softmax(x), row_softmax(np, x.astype("float64")), rtol=1e-5)
    assert softmax.cache_info().compiles <= 3


def test_a_refusal_gives_its_reason():
    spec = tdsl.TensorSpec((2048, 2048), "float32")
    program = tdsl.op(lambda x: x.sum(axis=1) + x.max(axis=0) @ x).compile(spec)
    assert any("not fused" in reason for kernel in program.kernels for reason in kernel.refusals)


def test_encoder_layer():
    x, weights = demo.random_inputs("float32")
    wide, wide_weights = demo.random_inputs("float64")
    got = tdsl.op(demo.encoder_layer)(x[:2, :37], weights)
    np.testing.assert_allclose(got, demo.encoder_layer(wide[:2, :37], wide_weights), atol=1e-4)


def test_turns_of_an_unrolled_loop_share_code():
    def layers(x, weights):
        for matrix in weights:
            x = np.tanh(x @ matrix)
        return x

    generator = np.random.default_rng(0)
    arrays = generator.normal(size=(300, 400)), generator.normal(size=(5, 400, 400)) / 20
    program = tdsl.op(layers).compile(*arrays)
    np.testing.assert_allclose(program(*arrays), layers(*arrays), atol=1e-12)
    assert len(program.kernels) == 5 > program.ir("llvm").count("define void") + 1

"""Narrow, quantized and thin products against NumPy, on each kind of processor that runs here."""

import mmap
import re
from unittest import mock

import numpy as np
import pytest

import tdsl
from tdsl.codegen.host import AARCH64, X86_64, host_processor, processor_for
from tdsl.lang.tracer.primitives import as_tensor
from tdsl.pipeline import Compilation
from tdsl.runtime.cpu.executor import CpuExecutor
from tests.trust.fences import between_fences

I32 = np.int32
NEEDS = {"": "", "skylake-avx512": "avx512bw", "haswell": "avx2", "x86-64": "sse2"}


@pytest.fixture(params=NEEDS, ids=lambda name: name or "host")
def any_cpu(request, monkeypatch):
    if request.param:
        if not host_processor().has(NEEDS[request.param]):
            pytest.skip("this processor cannot run that code")
        monkeypatch.setenv("TDSL_CPU", request.param)


def full_range(shape, dtype, seed=0):
    """Half are the extremes, on which an instruction that saturates would."""
    random, limits = np.random.default_rng(seed), np.iinfo(dtype)
    values = random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    extremes = random.choice(np.array([limits.min, limits.max], dtype), shape)
    return np.where(random.random(shape) < 0.5, values, extremes)


def whole_floats(shape, seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype("float32")


def check(function, *arrays):
    op = tdsl.op(function)
    np.testing.assert_array_equal(op(*arrays), function(*arrays), strict=True)
    return op.compile(*arrays)


def check_with_constant(function, x, weights):
    """The weights are a tensor of the program, as an ONNX model's are."""
    weights.flags.writeable = False
    op = tdsl.op(lambda x: function(x, tdsl.Tensor(as_tensor(weights).node)))
    np.testing.assert_array_equal(op(x), function(x, weights), strict=True)
    return op.compile(x).ir("fused")


def fenced(array):
    """A copy that ends where an unreadable page starts."""
    if not hasattr(mmap, "MAP_PRIVATE"):
        return array
    copy = between_fences(array.nbytes)[-array.nbytes :].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def centered(a, b):
    return (a.astype(I32) - a[:, :1].astype(I32)) @ (b.astype(I32) - b[:1].astype(I32))


@pytest.mark.parametrize(
    ("first", "second"),
    [("uint8", "int8"), ("int8", "int8"), ("uint8", "uint8"), ("int16", "uint16")],
)
def test_integer_products_are_exact(any_cpu, first, second):
    check(centered, full_range((19, 203), first), full_range((203, 70), second, 1))


@pytest.mark.parametrize("rows", [1, 3, 41])
@pytest.mark.parametrize("terms", [2101, 2104])
@pytest.mark.parametrize("order", "CF")
def test_integer_products_stay_inside_their_arrays(rows, terms, order):
    a, b = full_range((rows, terms), "int8"), full_range((terms, 67), "int8", 1)
    b = fenced(b) if order == "C" else fenced(b.T.copy()).T
    check(lambda a, b: a.astype(I32) @ b.astype(I32), fenced(a), b)


@pytest.mark.parametrize("terms", [130, 131])
def test_constant_integers_are_packed_narrow(any_cpu, terms):
    weights = full_range((terms, 75), "int8", 1)

    def product(a, b):
        return (a.astype(I32) - 7) @ (b.astype(I32) - 3)

    stages = check_with_constant(product, full_range((9, terms), "uint8"), weights)
    assert "_sums" in stages and "_packed" in stages


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "float64"])
def test_any_dtype_of_result(dtype):
    a, b = full_range((17, 64), "uint8"), full_range((64, 40), "int8")
    check(lambda a, b: a.astype(dtype) @ b.astype(dtype), a[::-1], b[:, ::-1])


def test_a_sum_that_outgrows_32_bits():
    a = np.full((2, 70_000), 255, "uint8")
    op = tdsl.op(lambda a, b: a.astype("int64") @ b.astype("int64").T)
    for terms in (30_000, 70_000):
        assert (op(a[:, :terms].copy(), a[:, :terms].copy()) == 255 * 255 * terms).all()
    check(lambda a, b: a.astype(I32) @ b.astype(I32).T, a, a.copy())


def test_quantized_layer_keeps_its_activations_narrow():
    def layer(x, w, scales):
        steps = np.clip(np.rint(x * 16) + 100, 0, 255).astype("uint8")
        return ((steps.astype(I32) - 100).astype("float32") * 0.5) @ (w.astype("float32") * scales)

    arrays = whole_floats((40, 96)), full_range((96, 80), "int8"), 2 ** whole_floats(80)
    assert re.search(r"t\d+: u8\[", check(layer, *arrays).ir("fused"))


def test_integer_convolution_with_padding():
    def convolved(x, w, zero):
        padded = np.pad(x.astype(I32) - zero.astype(I32), [(0, 0), (1, 1), (1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
        return np.einsum("chwij,ocij->ohw", windows, w.astype(I32))

    x, w = full_range((5, 14, 13), "uint8"), full_range((12, 5, 3, 3), "int8")
    check(convolved, x, w, np.array(77, "uint8"))


def scaled(fields, scales):
    groups = fields.reshape(*scales.shape, -1).astype("float32")
    return ((groups - 8) * scales[..., None]).reshape(len(scales), -1)


def in_halves(w, scales):
    blocks = w.reshape(len(w), -1, 16)
    return scaled(np.stack([blocks & 15, blocks >> 4], -2), scales)


UNPACKINGS = {
    "stacked": lambda w, s: scaled(np.stack([w & 15, w >> 4], -1), s),
    "shifted": lambda w, s: scaled(w[..., None] >> np.array([4, 0], "uint8") & 15, s),
    "halves": in_halves,
    "bytes": scaled,
}


@pytest.mark.parametrize("name", UNPACKINGS)
@pytest.mark.parametrize("rows", [1, 7, 300])
def test_four_bit_weights(name, rows):
    w, scales = full_range((131, 320), "uint8"), 2 ** whole_floats((131, 10), 1)
    x, unpack = whole_floats((rows, 320 if name == "bytes" else 640)), UNPACKINGS[name]
    program = check(lambda x, w, s: x @ unpack(w, s).T, x, fenced(w), scales)
    assert rows > 32 or "dot products" in program.ir("scheduled")


def test_four_bit_weights_on_any_processor(any_cpu):
    w, scales = full_range((131, 320), "uint8"), 2 ** whole_floats((131, 20), 1)
    check(lambda x, w, s: x @ UNPACKINGS["stacked"](w, s).T, whole_floats((5, 640)), w, scales)


@pytest.mark.parametrize("rows", [3, 50])
@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_narrow_constants_are_decoded_from_their_panels(rows, dtype):
    weights, scales = whole_floats((600, 75)).astype(dtype), 2 ** whole_floats(75)
    stages = check_with_constant(
        lambda x, w: x @ (w.astype("float32") * scales), whole_floats((rows, 600)), weights
    )
    assert "f32(constant" in stages and "_packed" in stages


@pytest.mark.parametrize("rows", [1, 2, 5, 30])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_thin_products(rows, dtype):
    x, w = (whole_floats((n, 8219), n).astype(dtype) for n in (rows, 37))
    check(lambda x, w: x @ w.T, fenced(x), fenced(w))
    check(lambda x, w: w @ x.T, x, w)


@pytest.mark.parametrize(
    ("triple", "cpu", "dtype", "instruction"),
    [
        (AARCH64, "neoverse-n1", "int8", "sdot"),
        (AARCH64, "apple-m1", "uint8", "udot"),
        (AARCH64, "neoverse-v2", "int8", "usdot"),
        (X86_64, "alderlake", "int8", "vpdpbusd"),
        (X86_64, "znver4", "int16", "vpdpwssd"),
        (X86_64, "haswell", "int8", "vpmaddwd"),
    ],
)
def test_each_instruction_is_reached(triple, cpu, dtype, instruction):
    """Nothing is run."""
    arrays = (
        np.empty((64, 64), "uint8" if instruction == "usdot" else dtype),
        np.empty((64, 64), dtype),
    )
    op = tdsl.op(lambda a, b: a.astype(I32) @ b.astype(I32))
    with mock.patch.object(CpuExecutor, "processor", lambda self: processor_for(triple, cpu)):
        recording, context, _ = op._dispatcher.record(arrays)
    assert f"\t{instruction}\t" in Compilation(recording.traced.graph, context).text("asm")

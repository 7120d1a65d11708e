"""The GPU's kernels against NumPy, at sizes that fit no tile, warp or vector."""

import math

import ml_dtypes
import numpy as np
import pytest

import tdsl
from benchmarks import more_workloads  # noqa: F401  (registers its workloads)
from benchmarks.workloads import WORKLOADS, row_softmax
from tdsl.ir.expr.scalar_ops import SCALAR_OPS
from tests.fuzz.generator import generate
from tests.fuzz.runner import check, compare

pytestmark = pytest.mark.usefixtures("gpu")

BFLOAT16 = ml_dtypes.bfloat16
# Plans for a full card come with sizes that the emulator can afford, if the card is this small.
SMALL_CARD = tdsl.Device("small_gpu", (1, 1), 96 << 10, "gpu")


def random(shape, dtype="float32", seed=0):
    rng = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind in "iub":
        return rng.integers(-100, 100, shape).astype(dtype)
    return rng.standard_normal(shape).astype(dtype)


def run(function, *arrays, device="cuda", plan=""):
    """`plan` is some of the text that shows that the intended kind of kernel ran."""
    op = tdsl.op(function, device=device)
    assert plan in op.compile(*arrays).ir("scheduled")
    return op(*arrays)


def assert_close(actual, expected, tolerance=2e-6):
    assert actual.shape == expected.shape
    error = np.abs(actual.astype(np.float64) - expected).max()
    assert error <= tolerance * max(np.abs(expected).max(), 1)


def _ragged(shape, shrunk):
    """Long extents become short and odd. Equal ones stay equal."""
    return tuple(n if n <= 8 else shrunk.setdefault(n, 21 + 2 * (n % 7)) for n in shape)


@pytest.mark.parametrize("name", [n for n, w in WORKLOADS.items() if "more" not in w.family])
def test_a_workload_agrees_with_numpy(name):
    workload, shrunk = WORKLOADS[name], {}
    arrays = [random(_ragged(s, shrunk), dtype, k) for k, (s, dtype) in enumerate(workload.args)]
    wide = [each.astype("float64") if each.dtype.kind == "f" else each for each in arrays]
    results = run(workload.build(tdsl), *arrays), workload.build(np)(*wide)
    for actual, expected in zip(
        *(r if isinstance(r, tuple) else (r,) for r in results), strict=True
    ):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("seed", range(1000, 1024))
def test_a_random_program_agrees_with_numpy(seed):
    check(generate(seed), "cuda", seed)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", BFLOAT16, "int8"])
def test_arithmetic_is_exact_at_any_alignment(dtype):
    def function(a, b, c):
        return a * b + c

    op = tdsl.op(function, device="cuda")
    a, b, c = (random((7, 1203), dtype, seed) for seed in range(3))
    for view in (np.s_[:, :1200], np.s_[1:, 1:1202], np.s_[:3, 3:8]):
        compare(
            op(a[view], b[view], c[0, view[1]]), function(a[view], b[view], c[0, view[1]]), None
        )
    assert op.cache_info().compiles == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_remainders_are_exact(dtype):
    limits = np.finfo(dtype)
    special = [0.0, -0.0, 0.1, -3, 1e10, 7e30, limits.max, limits.tiny, limits.smallest_subnormal]
    values = np.array([*special, np.inf, np.nan], dtype)
    a, b = values[:, None], values
    with np.errstate(all="ignore"):
        for function in (np.fmod, np.floor_divide):
            compare(run(lambda a, b, f=function: f(a, b), a, b), function(a, b), None)


@pytest.mark.parametrize("name", ["exp", "log", "sin", "tanh", "erf"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_math_functions_are_within_four_ulp(name, dtype):
    x = np.array([*np.linspace(-9, 9, 201), 1e-40, 87.5, -100, 1e22, 3e38, np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        expected = SCALAR_OPS[name].reference(x.astype("float64")).astype(dtype)
        compare(run(lambda x: getattr(tdsl, name)(x), x), expected, 4 * np.spacing(abs(expected)))


@pytest.mark.parametrize(
    ("shape", "axis", "plan"),
    [
        ((4700, 7), 1, "teams of 1 threads along rows"),
        ((401, 83), 1, "teams of 8 threads along rows"),
        ((41, 803), 1, "teams of 32 threads along rows"),
        ((9, 4099), 1, "teams of 256 threads along rows"),
        ((19, 1801), 0, "teams of 1 threads across columns"),
        ((131, 259), 0, "teams of 8 threads across columns"),
        ((11001, 3), 0, "teams of 32 threads across columns"),
        ((140_003,), 0, "kernel1"),
    ],
)
def test_every_kind_of_reduction(shape, axis, plan):
    x = random(shape)
    x.flat[5::977] = 5  # ties, of which the first counts
    device = "cuda" if plan == "kernel1" else SMALL_CARD
    results = run(lambda x: (x.sum(axis), x.argmax(axis)), x, device=device, plan=plan)
    assert_close(results[0], x.sum(axis, dtype="float64"), 2e-7)
    compare(results[1], x.argmax(axis), None)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float64"])
@pytest.mark.parametrize("axis", [0, 1])
def test_any_dtype_passes_between_threads(dtype, axis):
    def function(x):
        return x.min(axis), x.argmax(axis)

    x = random((37, 301), dtype)
    for actual, expected in zip(run(function, x), function(x), strict=True):
        compare(actual, expected, None)


def test_reductions_keep_their_promises():
    assert run(lambda x: x.sum(), np.full(200_000, 1 / 255, "float32")) == np.float32(784.31378)
    assert run(lambda x: x.var(), 40000 + np.arange(4, dtype="float32")) == 1.25
    assert run(lambda x: np.exp(x).sum(), np.zeros((1, 10), "float32")) == 10
    assert run(lambda x: x.argmax(), np.array([1, np.nan, 4.6, np.nan])) == 1


@pytest.mark.parametrize(
    ("shape", "axis", "plan"),
    [
        ((11, 301), 1, "teams of 32 threads"),
        ((8, 4099), 1, "teams of 256 threads"),
        ((4700, 7), 1, "1 lines in each"),
        ((23, 1031), 0, "2 lines in each"),
        ((70_001,), 0, "kernel2"),
        ((2203, 31), 0, "kernel2"),
    ],
)
def test_every_kind_of_scan(shape, axis, plan):
    x = random(shape, "int64")
    device = "cuda" if plan == "kernel2" else SMALL_CARD
    compare(
        run(lambda x: x.cumsum(axis) + 1, x, device=device, plan=plan), x.cumsum(axis) + 1, None
    )


def test_a_running_product_keeps_its_order():
    x = np.array([1e-30, 1e30, 1e30, 1e-30] * 40, "float32")
    compare(run(lambda x: x.cumprod(), x), x.cumprod(), None)


@pytest.mark.parametrize(("columns", "kernels"), [(1001, 1), (17_001, 2)])
def test_softmax_is_one_kernel_if_a_row_fits_in_shared_memory(columns, kernels):
    x, op = random((5, columns)), tdsl.op(lambda x: row_softmax(tdsl, x), device=SMALL_CARD)
    assert_close(op(x) * columns, row_softmax(np, x.astype("float64")) * columns)
    launches = op.compile(x).kernels
    assert len(launches) == kernels
    assert all(each.local_bytes <= SMALL_CARD.l1_bytes for each in launches)
    assert kernels == 1 or "shared memory" in launches[1].refusals[0]


@pytest.mark.parametrize(
    ("dtype", "sizes", "flipped", "plan"),
    [
        ("float32", (67, 261, 35), (), "64 x 64 results, 4 x 4"),
        ("float32", (131, 19, 135), (0, 1), "128 x 128 results, 8 x 8"),
        ("float64", (33, 17, 70), (1,), "64 x 64 results"),
        ("float16", (70, 45, 33), (0, 1), "64 x 64 results on the tensor cores"),
        ("float16", (23, 2051, 24), (), "tensor cores"),
        (BFLOAT16, (130, 72, 137), (), "128 x 128 results on the tensor cores"),
    ],
)
def test_matmul_with_its_epilogue(dtype, sizes, flipped, plan):
    # Small whole numbers, so that every order of the terms gives the same bits.
    a, b = (random(shape, "int8", k) // 20 for k, shape in enumerate([sizes[:2], sizes[1:]]))
    bias = random(sizes[2:], dtype)
    expected = np.maximum((a.astype("float64") @ b).astype(dtype) + bias, bias)
    a, b = (x.astype(dtype, order="CF"[k in flipped]) for k, x in enumerate((a, b)))
    op = tdsl.op(lambda a, b, bias: np.maximum(a @ b + bias, bias), device=SMALL_CARD)
    program = op.compile(a, b, bias)
    assert plan in program.ir("scheduled") and len(program.kernels) == 1
    compare(op(a, b, bias), expected, None)


def test_a_prologue_does_not_leak_into_the_padding():
    a, b = random((17, 19), "float16"), random((19, 21), "float16")
    actual = run(lambda a, b: (a + 1) @ (b + 2), a, b, plan="tensor cores")
    assert_close(actual, (a + 1).astype("float64") @ (b + 2), 1e-3)


def test_a_contraction_that_is_not_a_sum():
    def min_plus(a, b):
        return (a[:, :, None] + b).min(1)

    a, b = abs(random((70, 19))), abs(random((19, 33)))
    compare(run(min_plus, a, b, plan="64 x 64 results"), min_plus(a, b), None)


def test_captured_weights():
    x, weights = random((33, 70)), random((70, 131))
    assert_close(run(lambda x: x @ weights, x), x.astype("float64") @ weights)


def test_a_long_contraction_is_split():
    a = random((1101, 11))
    actual = run(lambda a: a.T @ a, a, plan="kernel1")
    assert_close(actual, a.T.astype("float64") @ a)


def test_a_convolution():
    x, w = random((2, 3, 11, 13)), random((9, 3, 3, 3))
    padded = np.pad(x.astype("float64"), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    expected = np.einsum("nchwij,ocij->nohw", windows, w)
    assert_close(run(lambda x, w: tdsl.conv2d(x, w, padding=1), x, w), expected)


@pytest.mark.parametrize("channels", [3, 5])
def test_short_rows_share_a_vector(channels):
    def normalize(image, mean):
        return image.astype("float32") / 255 - mean

    image, mean = random((11, 1001, channels), "uint8"), random((channels,))
    compare(run(normalize, image, mean, plan="2 x 4 points"), normalize(image, mean), None)


def test_gather_and_scatter():
    def function(table, rows):
        total = table * 0
        np.add.at(total, rows, table[rows[::-1]])
        total[rows, 1] = table[: len(rows), 0]
        return total

    table, rows = random((50, 37)), random((41,), "int64") % 90 - 45
    compare(run(function, table, rows), function(table, rows), None)


def test_a_scalar_function_gets_its_math_from_the_compiler():
    def halvings(x):
        steps = 0.0
        while x != 1:  # never ends for the zeros of an idle thread
            x, steps = x / 2, steps + 1
        return math.sin(steps) + math.exp(steps) % 0.3 + steps**1.5

    x = 2.0 ** np.arange(11)
    compiled = tdsl.scalar(halvings)
    assert_close(run(lambda x: compiled(x), x), np.vectorize(halvings)(x), 1e-11)
    gamma = tdsl.scalar(lambda x: math.gamma(x))
    with pytest.raises(tdsl.Error, match="gamma"):
        run(lambda x: gamma(x), x)


def test_sums_over_all_pairs_do_not_drift():
    a, b = np.full((9, 1500), 0.1, "float32"), np.zeros((10, 1500), "float32")
    got = run(lambda a, b: np.abs(a[:, None] - b).sum(-1), a, b, plan="in each thread's registers")
    assert np.abs(got / (float(a[0, 0]) * 1500) - 1).max() <= 2 * np.finfo("float32").eps


def test_complex_numbers_library_calls_and_shapes_from_data():
    def function(z, x):
        spectrum = np.fft.fft(z * 1j)[:, ::2] / z[:, :1]
        return spectrum, np.sort(x[x > 0]), np.median(x[:, :5], 1), np.bincount((x > 0).sum(1))

    x = random((3, 40), "float64", 0)
    z = x + 1j * x[::-1]
    for actual, expected in zip(run(function, z, x), function(z, x), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-12, strict=True)


def test_truncation_on_the_tensor_cores_does_not_grow_with_the_terms():
    a = np.random.default_rng(0).uniform(0.5, 1, (8, 6200)).astype(np.float16)
    exact = a.astype(np.float64) @ a.astype(np.float64).T

    def product(a, b):
        return a.astype(np.float32) @ b.astype(np.float32).T

    def summed(a, b):
        return (a.astype(np.float32)[:, None] * b.astype(np.float32)).sum(-1)

    assert_close(run(product, a, a, plan="tensor cores"), exact, 2**-16)
    assert_close(run(summed, a[:, :700], a[:, :700]), summed(a[:, :700], a[:, :700]), 3e-7)

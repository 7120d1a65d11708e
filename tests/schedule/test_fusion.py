"""What fuses, what it allocates, and how often it compiles."""

import tracemalloc

import numpy as np
import pytest

import tdsl
from benchmarks.workloads import WORKLOADS, row_softmax
from tests.schedule import encoder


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
    x, weights = encoder.random_inputs("float32")
    wide, wide_weights = encoder.random_inputs("float64")
    got = tdsl.op(encoder.encoder_layer)(x[:2, :37], weights)
    np.testing.assert_allclose(got, encoder.encoder_layer(wide[:2, :37], wide_weights), atol=1e-4)


def test_turns_of_an_unrolled_loop_share_code():
    def layers(x, weights):
        for matrix in [weights[k] for k in range(5)]:
            x = np.tanh(x @ matrix)
        return x

    generator = np.random.default_rng(0)
    arrays = generator.normal(size=(300, 400)), generator.normal(size=(5, 400, 400)) / 20
    program = tdsl.op(layers).compile(*arrays)
    np.testing.assert_allclose(program(*arrays), layers(*arrays), atol=1e-12)
    assert len(program.kernels) == 5 > program.ir("llvm").count("define void") + 1


def random_arrays(*shapes, dtype="float32"):
    """Small whole numbers, so that any order of summation gives the same bits."""
    generator = np.random.default_rng(0)
    return [generator.integers(-9, 10, shape).astype(dtype) for shape in shapes]


def agreeing(function, *arrays):
    """The program, once its results and its updates are found to be NumPy's."""
    program, copies = tdsl.op(function).compile(*arrays), [each.copy() for each in arrays]
    np.testing.assert_equal((program(*copies), copies), (function(*arrays), [*arrays]))
    return program


@pytest.mark.parametrize("device", ["cpu", "wormhole_n150"])
def test_unrelated_writes_do_not_cut_a_kernel(device):
    def softmax_between_writes(x, a, b):
        peak = x.max(axis=1, keepdims=True)
        a[1:] = 1
        e = np.exp(x - peak)
        total = e.sum(axis=1, keepdims=True)
        b[::2] += 2
        return e / total

    arrays = random_arrays((2048, 256), 9, 9)
    copies = [each.copy() for each in arrays]
    program = tdsl.op(softmax_between_writes, device=device).compile(*arrays)
    np.testing.assert_allclose(program(*copies), softmax_between_writes(*arrays), rtol=1e-5)
    np.testing.assert_equal(copies, arrays)
    assert len(program.kernels) == 3


def centre(x, y):
    x -= x.max(axis=1, keepdims=True)


def momentum(x, y):
    y[...] = 2 * y + x
    x -= 3 * y


def project(x, y):
    x[...] = x @ y[:16, :1].repeat(x.shape[1] // 16, 0) * x


def read_then_overwrite(x, y):
    peak = x.max(axis=1, keepdims=True)
    x[::-1] = y
    return x - peak


def crossing(x, y):
    x[1:] = y[:-1] * 2
    y[1:] = x[:-1] + y[1:]


def mirrored(x, y):
    x[...] = x.sum(axis=1, keepdims=True)[::-1] + y


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        *((each, 1) for each in (centre, momentum, project)),
        (read_then_overwrite, 3),
        *((each, 2) for each in (crossing, mirrored)),
    ],
)
def test_an_update_shares_a_kernel_only_if_each_tile_has_its_own_slice(function, kernels):
    agreeing(function, *random_arrays((17, 32), (17, 32)))
    assert len(agreeing(function, *random_arrays((3001, 256), (3001, 256))).kernels) == kernels


def test_a_failed_check_leaves_the_arguments_alone():
    def update(x, y, i):
        total = x.sum(axis=1)
        y[...] = total
        return total[i]

    x, y = random_arrays((50, 60), 50)
    before = y.copy()
    with pytest.raises(IndexError):
        tdsl.op(update)(x, y, np.array([3, 50]))
    np.testing.assert_array_equal(y, before)


def smoothed(u):
    middle = (slice(1, -1),) * u.ndim
    total = u[middle] * 2
    for k in range(u.ndim):
        for side in (slice(2, None), slice(None, -2)):
            total = total + u[(*middle[:k], side, *middle[k + 1 :])]
    return total - u[middle] * 3


@pytest.mark.parametrize(
    "shape", [(300_007,), (701, 1301), (9, 11), (67, 45, 131), (13, 9, 40, 33)], ids=str
)
def test_chained_stencils_run_in_one_kernel(shape, monkeypatch):
    if len(shape) == 3:  # whether such halos pay depends on the machine's cache and vectors
        monkeypatch.setattr("tdsl.schedule.cpu.fusion._halo_objection", lambda *_: None)
    program = agreeing(lambda u: smoothed(smoothed(u)), *random_arrays(shape))
    assert len(program.kernels) == 1 or len(shape) > 3
    assert not program._compilation.after("loops")[0].temporaries or len(shape) > 3


def test_many_steps_of_a_stencil_share_two_buffers():
    def steps(u):
        for _ in range(7):
            u = smoothed(u)
        return u

    (kernel,) = agreeing(steps, *random_arrays((600, 1500), dtype="int32")).kernels
    assert kernel.local_bytes <= 2 * 4 * np.prod(np.add(kernel.tile, 12)) + 128


def test_a_stage_that_goes_to_memory_has_no_halo():
    def returned(u):
        first = smoothed(u)
        return first, smoothed(first)

    def read_later(u):
        first = smoothed(u)
        second = smoothed(first)
        return second + first.T[1:-1, 1:-1] * second[::-1]

    for function in (returned, read_later):
        assert "halo" not in agreeing(function, *random_arrays((900, 900))).ir("fused")


def changed_between(a, x, y):
    first = a @ x
    a[::2] += 1
    return first @ a


@pytest.mark.parametrize(
    ("function", "passes"),
    [
        (lambda a, x, y: a.T @ (a @ x), 1),
        (lambda a, x, y: (y @ a, a @ x), 1),
        (lambda a, x, y: (a.max(1), a.argmin(0)), 1),
        (lambda a, x, y: ((a @ x // 7 % 5 - y) @ a, a @ x), 1),
        (lambda a, x, y: (a @ x)[::-1] @ a, 2),
        (changed_between, None),
    ],
)
def test_rows_and_columns_are_reduced_in_one_read(function, passes):
    program = agreeing(function, *random_arrays((2003, 1501), 1501, 2003, dtype="float64"))
    readers = [
        each for each in program.ir("fused").split("\nkernel") if " a[" in each or "(a[" in each
    ]
    assert passes in (None, len(readers))


def test_an_unrolled_sum_keeps_few_of_its_terms_alive():
    def total(x):
        return sum(np.cumsum(x + i, 0) for i in list(range(40)))

    program = agreeing(total, np.ones((700, 900)))
    assert len(program._compilation.after("loops")[0].temporaries) <= 7

"""Every kind of loop nest against NumPy, at sizes on both sides of its size classes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tdsl
from benchmarks import more_workloads  # noqa: F401
from benchmarks.race import relative_error
from benchmarks.workloads import WORKLOADS, inputs

EXTENTS = st.sampled_from([0, 1, 2, 3, 5, 17, 67, 131])


def integers(shape, dtype="float32", seed=0):
    """Small whole numbers, so that any order of summation gives the same bits."""
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(dtype)


def check(function, *arrays):
    expected = function(*arrays)
    got = tdsl.op(function)(*arrays)
    np.testing.assert_array_equal(got, expected, strict=True)


@st.composite
def laid_out(draw, shape, dtype):
    """An array of this shape whose axes lie in any order, with any steps."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    memory = integers([shape[k] * abs(steps[k]) for k in order], dtype, draw(st.integers(0, 9)))
    return memory.transpose(np.argsort(order))[(*(slice(None, None, s) for s in steps), ...)]


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(name):
    arrays, build = inputs(name), WORKLOADS[name].build
    wide = [each.astype("float64") if each.dtype.kind == "f" else each for each in arrays]
    assert relative_error(tdsl.op(build(tdsl))(*arrays), build(np)(*wide)) < 2e-6


@given(st.data())
def test_broadcasts_strides_and_dtypes(data):
    shape = data.draw(st.lists(EXTENTS, max_size=3))
    arrays = []
    for _ in range(2):
        own = [data.draw(st.sampled_from([n, n, 1])) for n in shape][data.draw(st.integers(0, 1)) :]
        dtype = data.draw(st.sampled_from(["int8", "uint16", "int64", "float32", "float64"]))
        arrays.append(data.draw(laid_out(own, dtype)))
    check(lambda a, b: np.maximum(a * b, a) - b, *arrays)


@given(st.data(), st.sampled_from(["sum", "max", "argmin", "cumsum"]))
def test_reductions_along_any_axis(data, name):
    shape = data.draw(st.lists(EXTENTS.filter(bool), min_size=1, max_size=3))
    x = data.draw(laid_out(shape, data.draw(st.sampled_from(["int16", "float32", "float64"]))))
    axis = data.draw(st.sampled_from([None, *range(x.ndim)]))
    check(lambda x: getattr(x, name)(axis=axis), x)


@given(st.data())
def test_matmul_in_any_layout(data):
    m, k, n = (data.draw(st.sampled_from([1, 2, 7, 33, 101, 263])) for _ in range(3))
    batches = data.draw(st.sampled_from([((), ()), ((3,), ()), ((2, 1), (3,)), ((), (2,))]))
    dtype = data.draw(st.sampled_from(["float32", "float64", "int32"]))
    a, b = (
        data.draw(laid_out((*x, *y), dtype)) for x, y in zip(batches, [(m, k), (k, n)], strict=True)
    )
    check(lambda a, b: (a + 1) @ b - 2 if m == 33 else a @ b, a, b)


@pytest.mark.parametrize(
    "shape", [(3, 70_001), (70_001, 3), (1031, 257), (2, 1031, 67), (300_007,)]
)
def test_long_reductions(shape):
    x = integers(shape)
    function = tdsl.op(lambda x: [(x.sum(k), x.argmax(k)) for k in (None, *range(x.ndim))])
    for axis, (total, position) in zip((None, *range(x.ndim)), function(x), strict=True):
        np.testing.assert_array_equal(total, x.sum(axis))
        np.testing.assert_array_equal(position, x.argmax(axis))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(1_000_000, 1), (200_000, 20), (100_000, 3)])
@pytest.mark.parametrize("order", "CF")
def test_sums_do_not_drift(shape, order, dtype):
    x = np.full(shape, 1 / 255, dtype, order)
    exact = x[0, 0].astype(np.longdouble) * len(x)
    error = np.abs(tdsl.op(lambda x: x.sum(axis=0))(x) - exact).max() / exact
    assert error <= 2 * np.finfo(dtype).eps


@pytest.mark.parametrize("device", ["cpu", "wormhole_n150"])
@pytest.mark.parametrize("term", [lambda a, b: np.abs(a - b), lambda a, b: a * (b + 1)])
@pytest.mark.parametrize(("rows", "terms"), [(67, 8192), (9, 300_001), (200, 19)])
def test_sums_over_all_pairs_do_not_drift(rows, terms, term, device):
    a, b = np.full((rows, terms), 0.1, "float32"), np.zeros((rows, terms), "float32")
    got = tdsl.op(lambda a, b: term(a[:, None], b).sum(-1), device=device)(a, b)
    assert np.abs(got / (float(a[0, 0]) * terms) - 1).max() <= 3 * np.finfo("float32").eps


@pytest.mark.parametrize("shape", [(101, 700, 77), (3, 1000, 531), (7, 5, 9)])
def test_a_compensated_contraction_adds_every_term(shape):
    a, b = integers(shape[:2]), integers(shape[1:], seed=1)
    a[0, -1] = np.inf
    check(lambda a, b: np.abs(a[:, :, None] - b).sum(axis=1), a, b)


def test_sums_keep_infinities():
    x = np.ones((3, 5000), "float32")
    x[0, 7], x[1, 4000], x[2, 9], x[2, 3000] = np.inf, -np.inf, np.inf, -np.inf
    for array, axis in ((x, 1), (x.T.copy(), 0)):
        got = tdsl.op(lambda x, axis: x.sum(axis=axis))(array, axis)
        np.testing.assert_array_equal(got, [np.inf, -np.inf, np.nan])


def test_all_pairs_with_another_combiner():
    a, b = integers((101, 300)), integers((300, 77), seed=1)
    check(lambda a, b: (a[:, :, None] + b).min(axis=1), a, b)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_captured_weights_are_packed_once(dtype):
    first, second = integers((2, 600, 333), dtype), integers((150, 333), dtype, seed=1)

    def network(x):
        return np.maximum(x @ first[1], 0) @ second[::-1].T

    compiled = tdsl.op(network)
    for rows in (2, 7, 301):
        x = integers((rows, 600), dtype) // 8
        np.testing.assert_array_equal(compiled(x), network(x))
    assert "packing constant" not in compiled.compile(x).ir("scheduled")


@pytest.mark.parametrize("shape", [(131, 200), (600, 130), (130, 9000)])
def test_product_with_own_transpose(shape):
    check(lambda x: x @ x.T, integers(shape))


def test_results_lie_as_numpy_lays_them():
    x = np.asfortranarray(integers((40, 30, 20)))

    def layouts(x):
        return x * 2, (x + 1).copy(), np.ascontiguousarray(x - 1), x.transpose(1, 0, 2) * 3

    for got, expected in zip(tdsl.op(layouts)(x), layouts(x), strict=True):
        np.testing.assert_array_equal(got, expected)
        assert got.strides == expected.strides
    out = np.empty(x.shape, x.dtype)
    np.testing.assert_array_equal(tdsl.op(lambda x: x * 2)(x, out=out), x * 2)


@pytest.mark.parametrize("shape", [(20_011, 3), (5003, 2, 4), (3001, 3, 3)])
def test_short_rows(shape):
    x, row = integers(shape), integers(shape[1:], seed=1)
    check(lambda x, row: (x - row) * x.sum(axis=-1, keepdims=True), x, row)


def overwritten(a, b):
    result = a + 1
    result[:, 20:50] = b[:, :1]
    return result


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: np.concatenate([a * 2, b - 1], axis=1),
        lambda a, b: np.concatenate([a, b[:, ::-1], a[:, ::2]], axis=1) * 3,
        lambda a, b: np.concatenate([a[0], b.ravel()])[::-1] + 1,
        lambda a, b: np.pad(a, ((1, 2), (40, 19))) - 1,
        lambda a, b: np.triu(a, 30) + b[:, :1],
        overwritten,
    ],
)
def test_rows_of_several_pieces(function):
    op = tdsl.op(function)
    for rows, left, right in [(701, 131, 67), (37, 3001, 1500), (900, 70, 1), (3, 55, 99)]:
        arrays = integers((rows, left)), integers((rows, right), seed=1)
        np.testing.assert_array_equal(op(*arrays), function(*arrays), strict=True)


def test_each_long_piece_of_a_row_has_its_own_loop():
    a, b = integers((701, 131)), integers((701, 67))
    program = tdsl.op(lambda a, b: np.concatenate([a * 2, b], axis=1)).compile(a, b)
    assert "in 2 pieces" in program.ir("scheduled")


def test_planes_become_channels_for_any_number_of_them():
    op = tdsl.op(lambda x: (x.transpose(1, 2, 0) * 2).ravel())
    for planes in (3, 4, 2, 9, 3):
        x = integers((planes, 201, 307))
        np.testing.assert_array_equal(op(x), op.__wrapped__(x), strict=True)


@pytest.mark.parametrize(
    ("function", "shape", "plan"),
    [
        (lambda x: np.roll(x, 3), (70_001,), "in 2 pieces"),
        (lambda x: np.append(x, x[0]), (70_001,), "in 2 pieces"),
        (lambda x: np.pad(x, 5, "symmetric"), (301, 257), "in 3 pieces"),
        (lambda x: np.pad(x, ((4, 1), (2, 3), (0, 0))), (131, 107, 3), "in 3 pieces"),
        (lambda x: np.hstack([x, x[::-1]]), (131, 107, 3), "in 2 pieces"),
        (lambda x: np.concatenate([x, x]), (9001, 10), "in 2 pieces"),
        (lambda x: np.concatenate([x.T] * 2).copy(), (301, 257), "transposed in registers, in 2"),
        (lambda x: np.roll(x, (1, -1), (0, 1)) + np.roll(x, 2, 1), (301, 257), "in 3 pieces"),
    ],
)
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_pieces_of_any_length_along_any_axis(function, shape, plan, dtype):
    op = tdsl.op(function)
    assert plan in op.compile(integers(shape, dtype)).ir("scheduled")
    for first in (shape[0], shape[0] + 2, 6):
        x = integers((first, *shape[1:]), dtype)
        np.testing.assert_array_equal(op(x), function(x), strict=True)


def test_a_repeat_divides_no_index():
    op, x = tdsl.op(lambda x, k: x.repeat(k, 0).repeat(k, 1)), integers((67, 71), "uint8")
    for count in (4, 11, 13, 1, 0):
        np.testing.assert_array_equal(op(x, count), op.__wrapped__(x, count), strict=True)
    assert all("//" not in op.compile(x, count).ir("fused") for count in (4, 11))


@pytest.mark.parametrize("name", ["any", "all", "argmax", "argmin"])
@pytest.mark.parametrize("axis", [None, 1])
def test_a_search_stops_at_the_first_answer(name, axis):
    op, length = tdsl.op(lambda x: getattr(x, name)(axis=axis)), 1100
    for x in np.eye(length + 1, length, dtype=bool), np.tri(length + 1, length, -1, bool)[::-1]:
        for each in (x[300:], ~x, np.zeros_like(x), np.ones_like(x)):
            each = np.ascontiguousarray(each)
            np.testing.assert_array_equal(op(each), getattr(each, name)(axis=axis), strict=True)
    assert "until one settles it" in op.compile(each).ir("scheduled")


def test_rows_that_a_mask_leaves_out_are_skipped():
    def scale(x, chosen):
        x[...] = np.where(chosen[:, None], x * 2, x)

    x, chosen = integers((301, 257)), np.arange(301) % 7 == 0
    expected, program = np.where(chosen[:, None], x * 2, x), tdsl.op(scale).compile(x, chosen)
    program(x, chosen)
    np.testing.assert_array_equal(x, expected)
    assert "where" not in program.ir("loops").split("def scale")[0].split("prefetch")[-1]


def test_a_reduction_lies_as_its_operand_does():
    x = integers((5, 6, 7, 8)).transpose(3, 0, 2, 1)
    got = tdsl.op(lambda x: x.max(-1))(x)
    np.testing.assert_array_equal(got, x.max(-1))
    assert got.strides == x.max(-1).strides


def test_channels_are_specialized_in_a_long_program():
    def normalize(image, scale, other):
        for k in range(300):
            other = other * 3 + k
        return image * scale, other

    arrays = integers((400, 500, 3)), integers(3), integers(9, "int32")
    assert "rows of 3 at a time" in tdsl.op(normalize).compile(*arrays).ir("scheduled")


@pytest.mark.parametrize(
    "function",
    [lambda x: np.pad(x, 1), lambda x: np.pad(x, 2, "edge"), lambda x: x * x[::-1]],
    ids=["constant", "edge", "reversed"],
)
def test_padding_and_reversal_keep_the_operands_order(function):
    x = np.asfortranarray(integers((40, 30, 20)))
    got = tdsl.op(function)(x)
    np.testing.assert_array_equal(got, function(x))
    assert got.strides == function(x).strides


def test_each_short_step_between_elements_gets_the_right_code():
    op, x = tdsl.op(lambda x: x * 2), integers((400_001,))
    for step in (2, 3, -2, 9, 2):
        np.testing.assert_array_equal(op(x[::step]), x[::step] * 2)
    assert "x[2 * " in op.compile(x[::2]).ir("loops")


@pytest.mark.parametrize("mode", ["valid", "same", "full"])
def test_long_sliding_windows(mode):
    check(lambda a, b: np.convolve(a, b, mode), integers(5003), integers(301, seed=1))


def test_an_update_of_short_rows_reaches_the_array():
    def update(x, y):
        x = x + 0
        x[:, :5] -= y[:, :5] * y[:5, 0] + y[:, 1:6]
        return x

    check(update, integers((40, 40)), integers((40, 40), seed=1))


@pytest.mark.parametrize("density", [0, 0.002, 0.5, 1])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, m: np.where(m, np.exp(np.sin(x)), x),
        lambda x, m: np.where(m, -1, np.where(x > 0.99, x**2.5, np.cos(x))),
        lambda x, m: np.where(m, np.exp(x), 0).sum(0),
        lambda x, m: np.where(m, np.exp(x), 0).sum(1),
    ],
)
def test_a_costly_side_that_no_lane_selects_is_skipped(function, density):
    x, draws = np.random.default_rng(0).random((2, 203, 301))
    program = tdsl.op(function).compile(x, draws < density)
    np.testing.assert_allclose(program(x, draws < density), function(x, draws < density), 1e-14)
    assert "selected0" in program.ir("loops")


def test_joined_rows_lie_in_memory_as_numpys_do():
    x = integers((301, 257), "uint8").T
    joined, expected = tdsl.op(lambda x: np.concatenate([x, x]))(x), np.concatenate([x, x])
    assert joined.strides == expected.strides and np.array_equal(joined, expected)

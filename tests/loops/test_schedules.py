"""What Python's loops become, and that each way of running them keeps NumPy's bits."""

import copy

import numpy as np
import pytest

import tdsl

AXIS, REDUCTION, ORDERED = "an axis:", "a reduction:", "a reduction, in the order written"
THREADS, TILES = "a kernel whose threads share its trips", "a loop inside each tile"
KERNEL, INNER, DRIVER = "a loop in one kernel", "a loop in the same kernel", "a loop in the driver"


def random(*shape, dtype=np.float64):
    return (np.random.default_rng(shape).random(shape) * 9 + 1).astype(dtype)


def loops_of(program):
    return [
        line.partition(" became ")[2]
        for line in program.ir("scheduled").splitlines()
        if " became " in line
    ]


def check(function, args, *became):
    """Returns the program."""
    op, given, expected = tdsl.op(function), copy.deepcopy(args), copy.deepcopy(args)
    np.testing.assert_equal([op(*given), given], [function(*expected), expected])
    program = op.compile(*args)
    found = loops_of(program)
    assert len(found) == len(became) and all(map(str.startswith, found, became)), found
    return program


def test_three_loops_are_a_contraction_that_adds_in_order():
    def product(a, b, c):
        for i in range(len(a)):
            for k in range(len(b)):
                for j in range(b.shape[1]):
                    c[i, j] += a[i, k] * b[k, j]

    program = check(product, [random(19, 31), random(31, 45), random(19, 45)], AXIS, ORDERED, AXIS)
    assert "results in registers" in program.ir("scheduled")


@pytest.mark.parametrize("side", [7, 70])
def test_a_triangle_is_a_contraction_and_the_rest_is_untouched(side):
    def lower(a, c):
        for i in range(len(a)):
            for k in range(a.shape[1]):
                c[i, : i + 1] += a[i, k] * a[: i + 1, k]

    def upper(a, c):
        for i in range(len(a) - 1):
            c[i + 1 :, i] = c[i, i + 1 :] = a[i + 1 :] @ a[i]

    def by_element(a, c):
        for i in range(len(a)):
            for j in range(i + 1, len(a)):
                for k in range(a.shape[1]):
                    c[i, j] -= a[i, k] * a[j, k]

    args = [random(side, 21).round(), random(side, side)]
    nests = {lower: (AXIS, ORDERED), upper: (AXIS,), by_element: (AXIS, AXIS, ORDERED)}
    for function, became in nests.items():
        assert "results in registers" in check(function, args, *became).ir("scheduled")


def test_a_sum_of_floats_keeps_its_order_and_one_of_integers_need_not():
    def total(x):
        result = x[0]
        for i in range(1, len(x)):
            if x[i] > 3:
                result += x[i] / 3 if x.dtype.kind == "f" else x[i]
        return result

    check(total, [random(1000, dtype=np.float32)], ORDERED)
    check(total, [random(1000, dtype=np.int32)], REDUCTION)


def test_a_recurrence_stays_in_a_register_and_the_report_names_it():
    def smooth(y):
        for t in range(1, len(y)):
            y[t] = 0.25 * y[t] + 0.75 * y[t - 1]

    program = check(smooth, [random(100)], KERNEL)
    assert "a trip writes y[" in " ".join(program.report().split())
    assert "became a loop in one kernel" in program._repr_html_()
    assert program.ir("loops").rpartition("in range(")[2].count("y[") == 3


@pytest.mark.parametrize("order", "CF")
def test_sweeps_run_in_tiles_of_the_independent_axis(order):
    def sweep(x):
        for k in range(1, x.shape[1]):
            x[:, k] -= x[:, k - 1] / 3

    def by_element(x):
        for row in range(len(x)):
            for k in range(1, x.shape[1]):
                x[row, k] -= x[row, k - 1] / 3

    x = np.asarray(random(53, 20), order=order)
    check(sweep, [x], TILES)
    check(by_element, [x], *((AXIS, TILES) if order == "F" else (THREADS, INNER)))


def test_rows_of_a_sparse_matrix_are_shared_by_threads():
    def multiply(starts, columns, x):
        y = np.zeros(len(starts) - 1, x.dtype)
        for i in range(len(y)):
            y[i] = x[columns[starts[i] : starts[i + 1]]].sum()
        return y

    columns = random(300, dtype=np.int64)
    check(multiply, [np.arange(17) ** 2, columns, random(10, dtype=np.int64)], THREADS)


def test_a_failed_check_leaves_the_writes_of_earlier_trips():
    def gather(x, at, out):
        for i in range(len(at)):
            out[i] = x[at[i]]

    at, out = np.arange(40), np.zeros(40)
    with pytest.raises(IndexError):
        tdsl.op(gather)(np.ones(25), at, out)
    np.testing.assert_array_equal(out, at < 25)


@pytest.mark.parametrize("side", [9, 200])
def test_time_steps_take_turns_in_their_buffers(side):
    def waves(u, steps):
        before = u * 0.5
        for _ in range(steps):
            before, u = u, np.roll(u, 1, 0) + np.roll(u, -1, 1) - before
        return before, u

    op = tdsl.op(waves)
    for steps in (3, 4, 5, 0, -1, 1):
        np.testing.assert_equal(op(random(side, side), steps), waves(random(side, side), steps))
    assert op.cache_info().variants == 1
    program = check(waves, [random(side, side), 7], DRIVER if side > 100 else KERNEL)
    body = program.ir("placed").partition("for k")[2].partition("\nglobal")[0]
    assert body.count("] = ") == 1


@pytest.mark.parametrize("device", ["cpu", "wormhole_n150"])
def test_the_estimate_counts_trips(device):
    def steps(x, w, count):
        for _ in range(count):
            x = np.tanh(x @ w)
        return x

    op, x = tdsl.op(steps, device=device), random(64, 64, dtype=np.float32)
    few, many = (op.compile(x, x, count).estimate() for count in (20, 200))
    assert many.flops == 10 * few.flops and many.seconds > 5 * few.seconds


def test_no_count_compiles_again_a_sum_that_moves_through_no_array():
    def drift(x, v, steps):
        for _ in range(steps):
            x += v
        return x

    op = tdsl.op(drift)
    for steps in (20, 0, 3, 5000):
        np.testing.assert_equal(op(random(40), 0.1, steps), drift(random(40), 0.1, steps))
    assert op.cache_info().variants == 1


def test_a_loop_whose_sums_share_their_work_stays_whole():
    def forces(p, f):
        for j in range(1, len(p)):
            x, y = p[0, 0] - p[j, 0], p[0, 1] - p[j, 1]
            g = 1 / np.sqrt(x * x + y * y)
            f[0, 0] += g * x
            f[0, 1] += g * y
            f[j, 0] -= g * x
            f[j, 1] -= g * y

    check(forces, [random(40, 2), random(40, 2)], KERNEL)


def test_an_update_reads_the_copy_that_the_user_made():
    def relax(p, steps):
        for _ in range(steps):
            old = p.copy()
            p[1:-1] = old[2:] + old[:-2]
            p[0] = old[1] + old[-2]
            p[-1] = old[0] - p[1]

    program = check(relax, [random(40, 30), 20], KERNEL)
    assert program.ir("fused").count("global t") == 1

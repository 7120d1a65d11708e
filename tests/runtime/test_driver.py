"""Each statement of the driver, on the host and on the emulated GPU, against plain Python."""

from contextlib import suppress

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tdsl.ir.dtypes import BOOL, FLOAT32, INDEX, INT64
from tdsl.ir.expr.algebra import cast, load
from tdsl.ir.expr.expression import ONE, TRUE, ZERO, buffer, constant, lane, symbol, variable
from tdsl.ir.loops.statements import (
    Allocate,
    Assign,
    Break,
    Call,
    Fail,
    For,
    If,
    Local,
    Store,
    Temporary,
    View,
    While,
)
from tests.runtime.drivers import LENGTH, STEP, UNIT, A, B, N, X, Y
from tests.trust.fences import allocator, fenced_runtime, needs_fences

pytestmark = pytest.mark.filterwarnings("error")
COUNT, VALUE = variable("count", INDEX), variable("value", INT64)
x = np.array([27, 1, 6, 97, 2])


def assign(name, value):
    return Assign((name,), (value,))


def number(value):
    return cast(value, INT64)


def copy(drivers, target, source, units=LENGTH):
    return drivers.launch([Store(target, UNIT, load(source, UNIT))], units)


def collatz(start):
    steps = 0
    while start != 1:
        start, steps = 3 * start + 1 if start % 2 else start // 2, steps + 1
    return steps


def collatz_loop(position):
    odd, even = assign(VALUE, VALUE * 3 + 1), assign(VALUE, VALUE >> 1)
    turn = If((VALUE & 1).equals(1), (odd,), (even,)), assign(COUNT, COUNT + 1)
    start = Assign((VALUE, COUNT), (load(X, position), ZERO))
    return start, While(VALUE.differs(1), turn), Store(Y, position, number(COUNT))


@pytest.mark.parametrize("work", [1, 10**6])
def test_a_counted_loop_of_launches_compiles_once(drivers, work):
    add = drivers.launch([Store(Y, UNIT, load(Y, UNIT) * 2 + number(STEP))], LENGTH, work)
    op = drivers.op([copy(drivers, Y, X), For(STEP, N, (add,))])
    for n in (3, 0, -2, 9):
        expected = x
        for step in range(n):
            expected = expected * 2 + step
        assert_array_equal(op(x, n), expected)
    assert op.cache_info().compiles == 1


@pytest.mark.parametrize("place", ["driver", "kernel", "optimized kernel"])
def test_while_and_else(drivers, place):
    if place == "driver":
        step = For(STEP, LENGTH, collatz_loop(STEP))
    else:
        step = drivers.launch(collatz_loop(UNIT), LENGTH, optimize=place != "kernel")
    assert drivers.op([step])(x, 0).tolist() == list(map(collatz, x.tolist()))


@pytest.mark.parametrize("place", ["driver", "kernel", "optimized kernel"])
def test_a_break_leaves_the_inner_loop_with_its_variables(drivers, place):
    other = symbol("other")
    stop = If(load(X, other) > load(X, STEP), (assign(COUNT, COUNT + 100), Break()))
    inner = For(other, LENGTH, (stop, assign(COUNT, COUNT + 1)))
    step = For(STEP, LENGTH, (assign(COUNT, ZERO), inner, Store(Y, STEP, number(COUNT))))
    if place != "driver":
        step = drivers.launch([step], optimize=place != "kernel")
    assert drivers.op([step])(x, 0).tolist() == [103, 100, 100, 5, 100]


@pytest.mark.parametrize(("start", "step"), [(5, 1), (0, 7), (400_000, -3)])
def test_a_long_loop_takes_every_turn_once(on_cpu, start, step):
    loop = For(STEP, N, (assign(VALUE, VALUE * 31 + number(STEP)),), constant(start), step)
    body = assign(VALUE, number(ZERO)), loop, Store(Y, ZERO, VALUE)
    op = on_cpu.op([on_cpu.launch(body, optimize=True)], 1)
    for n in (0, 65_541, 65_542, 600_001):
        expected = 0
        for position in range(start, n, step):
            expected = (expected * 31 + position) % 2**64
        assert op(x, n).view(np.uint64)[0] == expected


def test_a_condition_reads_what_a_kernel_has_just_written(drivers):
    halve = drivers.launch([Store(Y, UNIT, load(Y, UNIT) >> 1)], LENGTH)
    op = drivers.op([copy(drivers, Y, X), While(load(Y, constant(3)) > number(N), (halve,))])
    assert_array_equal(op(x, 12), x >> 3)
    assert_array_equal(op(x, 97), x)


def test_only_the_branch_taken_runs_or_reads(drivers):
    far = load(X, N)  # far outside x when n is large
    fill = drivers.launch([Store(Y, UNIT, number(LENGTH))], LENGTH)
    inside = copy(drivers, Y, X), Store(Y, ZERO, far), Store(Y, ONE, far, far > 50)
    masked = Store(Y, constant(2), load(X, N, N < LENGTH))
    op = drivers.op([If(N < LENGTH, inside, (fill,)), masked])
    assert op(x, 3).tolist() == [97, 97, 97, 97, 2]
    assert op(x, 4).tolist() == [2, 1, 2, 97, 2]
    assert op(x, 1 << 40).tolist() == [5, 5, 0, 5, 5]


def test_buffers_trade_places(drivers):
    add = drivers.launch([Store(B, UNIT, load(A, UNIT) + load(A, LENGTH - 1 - UNIT) * 2)], LENGTH)
    steps = [copy(drivers, A, X), For(STEP, N, (add, Assign((A, B), (B, A)))), assign(Y, A)]
    op = drivers.op(steps, temporaries=[Temporary((each,), LENGTH * 8) for each in (A, B)])
    expected = x
    for n in range(4):
        assert_array_equal(op(x, n), expected)
        expected = expected + expected[::-1] * 2


def test_a_result_is_sized_by_data(drivers):
    size = symbol("size", lowest=0)
    fill = drivers.launch([Store(Y, UNIT, number(UNIT * UNIT))], size)
    op = drivers.op([assign(size, cast(load(X, N), INDEX)), Allocate(Y, size * 8), fill], size)
    for n in (0, 1):
        assert_array_equal(op(x, n), np.arange(x[n]) ** 2)
    assert op(x - 1, 1).shape == (0,)
    out = np.zeros(12, np.int64)[::2]
    assert op(x, 2, out=out).base is out.base and out.tolist() == [0, 1, 4, 9, 16, 25]
    with pytest.raises(ValueError, match=r"has shape \(6,\), but the result has \(2,\)"):
        op(x, 4, out=out)
    with pytest.raises(MemoryError, match="could not allocate"):
        op(x << 56, 0)


def test_a_buffer_grows_in_a_loop_and_keeps_its_contents(drivers):
    append = Allocate(Y, (COUNT + 1) * 8, keeps=True), Store(Y, COUNT, number(COUNT * 3))
    loop = While(COUNT < N, (*append, assign(COUNT, COUNT + 1)))
    op = drivers.op([assign(COUNT, ZERO), loop], COUNT)
    for n in (0, 1, 70):
        assert_array_equal(op(x, n), np.arange(n) * 3)


@pytest.mark.parametrize("room", [1, 2, 3])
def test_large_late_results_own_their_memory(on_cpu, room):
    fill = on_cpu.launch([Store(Y, UNIT, number(UNIT + N))], N)
    op, lengths = on_cpu.op([Allocate(Y, N * 8 * room), fill], N), (5000, 5001, 5002)
    results = [op(x, n) for n in lengths]
    results[0].resize(9000, refcheck=False)
    for n, result in zip(lengths, results, strict=True):
        assert result.flags.owndata and result.base is None
        assert_array_equal(result[:n], np.arange(n) + n)


def test_scratch_that_depends_on_a_counter(on_cpu, threads):
    threads(3)
    own, k = buffer("own", INT64, "local"), symbol("k")
    fill = For(k, STEP * 100, (Store(own, k, number(UNIT + k)),))
    add = For(k, STEP * 100, (Store(Y, UNIT, load(Y, UNIT) + load(own, k)),))
    launch = on_cpu.launch(
        [fill, add], LENGTH, 10**6, locals=[Local(own, ZERO)], scratch=STEP * 800
    )
    result = on_cpu.op([copy(on_cpu, Y, X), For(STEP, N, (launch,))])(x, 40)
    sums = [sum(unit + k for step in range(40) for k in range(step * 100)) for unit in range(5)]
    assert_array_equal(result, x + sums)


@pytest.mark.parametrize("place", ["driver", "kernel"])
def test_a_failure_names_its_values_and_nothing_after_it_runs(drivers, place):
    check = If(N >= LENGTH, (Fail(IndexError, "{} is past {}", (N, LENGTH)),))
    read = For(STEP, LENGTH, (check, Store(Y, STEP, load(X, N))))
    op = drivers.op(
        [read if place == "driver" else drivers.launch([read]), Store(X, ZERO, load(Y, ONE))]
    )
    given, out = x.copy(), np.zeros(5, np.int64)
    with pytest.raises(IndexError, match=f"^{1 << 40} is past 5$"):
        op(given, 1 << 40, out=out)
    assert not out.any() and given[0] == 27
    assert op(given, 3).tolist() == [97] * 5


def test_the_lowest_unit_that_fails_is_reported(on_cpu, threads):
    threads(4)
    fails = If(
        UNIT >= N, (If(UNIT > N + 9, (While(TRUE, ()),)), Fail(ValueError, "unit {}", (UNIT,)))
    )
    op = on_cpu.op([on_cpu.launch([fails], 4000, 10**7)])
    for n in (0, 999, 2500):
        with pytest.raises(ValueError, match=f"^unit {n}$"):
            op(x, n)


def test_a_call_gets_copies_and_its_exceptions_arrive(drivers):
    seen = []

    def function(array, *numbers):
        seen.append((array, numbers))
        return [array * (12 // numbers[0])]

    spaced = View(Y, (LENGTH - 3,), (constant(2),))
    numbers = N - STEP, cast(STEP, FLOAT32) / 2, STEP > 0
    call = Call(function, (View(X, (LENGTH - 3,), (ONE,)), *numbers), (spaced,))
    op = drivers.op([copy(drivers, Y, X), For(STEP, constant(2), (call,))])
    assert op(x, 4).tolist() == [108, 1, 4, 97, 2]
    assert [numbers for _, numbers in seen] == [(4, 0.0, False), (3, 0.5, True)]
    assert not np.shares_memory(seen[0][0], x)
    with pytest.raises(ZeroDivisionError):
        op(x, 0)
    assert len(seen) == 3


@needs_fences
def test_allocations_are_freed_however_the_call_ends(on_cpu):
    grow = Allocate(A, STEP << 20), Allocate(B, STEP << 20, keeps=True), Assign((A, B), (B, A))
    fail = If(N.equals(1), (Fail(ValueError, "no"),))
    op = on_cpu.op([For(STEP, constant(5), grow), fail, Allocate(Y, N << 59)], 0)
    with fenced_runtime():
        before = len(allocator().taken)
        for n in (0, 1, 2):
            with suppress(ValueError, MemoryError):
                op(x, n)
            assert len(allocator().taken) == before


def test_the_driver_prints_like_python(on_cpu):
    def announce():
        pass

    turn = (
        Allocate(A, COUNT * 8, keeps=True),
        If(load(X, COUNT) < 0, (Fail(ValueError, "at {}", (COUNT,)),), (Break(),)),
        copy(on_cpu, A, X, COUNT),
        Call(announce, (COUNT, View(A, (COUNT,), (ONE,))), ()),
    )
    op = on_cpu.op([assign(COUNT, N), While(COUNT < 9, turn), assign(Y, A)], COUNT)
    assert op.compile(x, 1).ir("loops").split("\n\n\n")[1].splitlines() == [
        "def driven(x: i64[:]):",
        "    count = n",
        "    while count < 9:",
        "        a: i64[:] = grow(a, bytes=8 * count)",
        "        if x[count] < 0:",
        "            raise ValueError('at {}'.format(count))",
        "        else:",
        "            break",
        "        launch(kernel1, units=count)(a, x)",
        "        call(announce)(count, view(a, shape=[count], strides=[1]))",
        "    y: i64[:] = a",
        "    return result(y, shape=[count], strides=[1])",
    ]


@pytest.mark.parametrize(
    ("steps", "problem"),
    [
        ([Break()], "outside every loop"),
        ([If(N > 0, (assign(COUNT, N),)), assign(VALUE, number(COUNT))], "count is used where"),
        ([Store(Y, STEP, number(N))], "step is used where"),
        ([Store(A, ZERO, number(N))], "a is used where"),
        ([assign(STEP, N), assign(STEP, N)], "cannot be set again"),
        ([assign(VALUE, N > 0)], "another type"),
        ([While(N, ())], "needs one bool"),
        ([Store(Y, lane(4), number(N))], "has a vector"),
        ([Allocate(A, N), assign(A, X)], "only trade places"),
        ([Allocate(X, N)], "memory twice"),
        ([Fail(ValueError, "{}", (cast(N, BOOL),))], "three integers"),
    ],
)
def test_the_verifier_refuses(on_cpu, steps, problem):
    with pytest.raises(AssertionError, match=problem):
        on_cpu.op(steps)(x, 1)


def test_a_kernel_may_not_allocate(on_cpu):
    with pytest.raises(AssertionError, match="only the driver"):
        on_cpu.op([on_cpu.launch([Allocate(A, N)])])(x, 1)

"""Loops, branches, variables, shuffles and indices, and where their code ends up."""

import gc
import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tdsl.codegen.builder import linker_name
from tdsl.codegen.functions import emit_functions
from tdsl.codegen.host import AARCH64, X86_64, host_processor, processor_for
from tdsl.codegen.loader import load_object
from tdsl.codegen.machine import assembly, compile_object
from tdsl.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT8, INT32, INT64
from tdsl.ir.expr.algebra import apply, cast, evaluate, load, minimum, shuffle, where
from tdsl.ir.expr.expression import ONE, ZERO, axis, buffer, constant, lane, make, symbol, variable
from tdsl.ir.expr.scalar_ops import ScalarFunction
from tdsl.ir.loops.statements import (
    Assign,
    Comment,
    For,
    If,
    Launch,
    Local,
    LoopProgram,
    Prefetch,
    Store,
)
from tdsl.ir.loops.text import format_function, format_loops
from tests.codegen.kernels import build, each_processor, fenced, function_of, run

HOST = host_processor()
N = symbol("n", lowest=0)
STEP = axis("i", N)
X, Y = buffer("x", INT64), buffer("y", INT64)


def assign(target, value):
    return Assign((target,), (value,))


@pytest.mark.parametrize("count", [0, 1, 10])
def test_variables_are_assigned_all_at_once(count):
    a, b, odd = (variable(name, INT64) for name in ("a", "b", "odd"))
    zero, one = constant(0, INT64), constant(1, INT64)
    step = (Assign((a, b), (b, a + b)), If((a & 1).equals(1), (assign(odd, odd + a),)))
    body = [Assign((a, b, odd), (zero, one, zero)), For(STEP, N, step)]
    got = np.zeros(2, np.int64)
    run(HOST, {Y: got, N: count}, [*body, Store(Y, ZERO, a), Store(Y, ONE, odd)])
    numbers = [0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55][: count + 1]
    assert got.tolist() == [numbers[-1], sum(number for number in numbers if number % 2)]


def test_loads_see_every_earlier_store():
    scratch = buffer("scratch", INT64, "local")
    first = load(scratch, ZERO)
    doubling = (Store(Y, STEP, first), If(STEP > 0, (Store(scratch, ZERO, first * 2),)))
    body = [Store(scratch, ZERO, first + 3), Store(Y, N + 1, first), For(STEP, N, doubling)]
    got = np.zeros(6, np.int64)
    run(HOST, {Y: got, N: 4}, [*body, Store(Y, N, first)], [Local(scratch, constant(64))])
    assert got.tolist() == [3, 3, 6, 12, 24, 3]


def test_loads_stay_inside_branches():
    flag, got = symbol("flag", BOOL), np.zeros(3, np.int64)
    body = [For(STEP, N, (If(flag, (Store(Y, STEP, load(X, ZERO)),)), Prefetch(X, STEP - 99)))]
    kernel = build(HOST, [X, Y, N, flag], body)
    kernel(fenced(np.zeros(0, np.int64)), got, 3, False)
    kernel(np.array([7]), got, 2, True)
    assert got.tolist() == [7, 7, 0]


@each_processor
@pytest.mark.parametrize("width", [3, 20, 48])
def test_shuffles_and_wide_variables(processor, width):
    rng = np.random.default_rng(width)
    data = rng.integers(0, 1000, (2, width)).astype(np.int32)
    source, target = buffer("source", INT32), buffer("target", INT32)
    total, seen = variable("total", INT32, width), variable("seen", BOOL, width)
    row = load(source, STEP * width + lane(width))
    body = [
        Assign((total, seen), (constant(1, INT32), constant(False, BOOL))),
        For(STEP, N, (Assign((total, seen), (total + row, seen | (row > 800))),)),
    ]
    picks = rng.integers(0, 2 * width, 37).tolist()
    body.append(Store(target, lane(37), shuffle(picks, total, cast(seen, INT32))))
    body.append(Store(target, 37 + lane(37), shuffle(picks, total, constant(-1, INT32))))
    body.append(Store(target, constant(74), shuffle([width - 1], total)))
    got, sums = np.zeros(75, np.int32), data.sum(0) + 1
    run(processor, {source: data, target: got, N: 2}, body)
    with_seen, with_fill = np.r_[sums, (data > 800).any(0)], np.r_[sums, np.full(width, -1)]
    assert got.tolist() == [*with_seen[picks], *with_fill[picks], sums[-1]]


@each_processor
@pytest.mark.parametrize("width", [1, 12])
def test_index_arithmetic(processor, width):
    base, signed, size = symbol("base"), symbol("signed"), symbol("size", lowest=1)
    lanes = lane(width)
    position = base + lanes
    indices = [position // size, position % size, position // 7, position % 7, (N + lanes) // size]
    indices += [position // signed, position % signed, (base - 3 * lanes) // size, N % size]
    indices += [(N % 5 + lanes) // 3, minimum(position, size), position * position - 3 * size]
    indices += [where(position < size, lanes, -lanes), where(position.equals(size), ONE, lanes)]
    values = [cast(index, dtype) for index in indices for dtype in (INT64, INT32)]
    values += [cast(position, dtype) for dtype in (INT8, FLOAT32, FLOAT64, BOOL)]
    body = [Store(Y, at * width + lanes, cast(value, INT64)) for at, value in enumerate(values)]
    kernel = build(processor, [Y, base, signed, size, N], body)
    for numbers in [(0, 3, 1, 0), (-5, -1, 3, 8), (95, -7, 100, 99), (2**31 - 4, 2, 2**31, 2**40)]:
        got = np.zeros((len(values), width), np.int64)
        kernel(got, *numbers)
        for value, row in zip(values, got, strict=True):
            expected = evaluate(value, dict(zip((base, signed, size, N), numbers, strict=True)))
            np.testing.assert_array_equal(row, np.asarray(expected).astype(np.int64), str(value))
    kernel(got, -(2**63), -1, 0, 5)  # outside the contract, but it must not trap
    kernel(got, 1, 0, 0, 5)


@each_processor
def test_positions_become_floats(processor):
    target, start = buffer("target", FLOAT32), 2**24 - 8
    position = STEP + lane(8)
    body = [
        For(
            STEP, N, (Store(target, position - start, cast(position, FLOAT32)),), constant(start), 8
        )
    ]
    got = np.zeros(32, np.float32)
    run(processor, {target: got, N: start + 32}, body)
    np.testing.assert_array_equal(got, np.arange(start, start + 32).astype(np.float32))


@pytest.mark.parametrize("width", [1, 5])
def test_scalar_functions_are_inlined(width):
    text = """define i1 @exceeds(i64 %x, i1 %flip) alwaysinline {
      %more = icmp sgt i64 %x, 2
      %result = xor i1 %more, %flip
      ret i1 %result
    }"""
    function = ScalarFunction("exceeds", "exceeds", (INT64, BOOL), BOOL, text, bool)
    offset = STEP + lane(width)
    called = make("call", BOOL, (load(X, offset), offset.equals(4)), function)
    body = [For(STEP, N, (Store(Y, offset, cast(called, INT64)),), step=width)]
    got = np.zeros(5, np.int64)
    run(HOST, {X: np.arange(5), Y: got, N: 5}, body)
    assert got.tolist() == [0, 0, 0, 1, 0]
    assert "exceeds" not in assembly(emit_functions([function_of([X, Y, N], body)], HOST), HOST)


def test_scalar_functions_may_call_the_c_library():
    text = """declare double @cbrt(double)
    define double @root(double %x) alwaysinline {
      %result = call double @cbrt(double %x)
      ret double %result
    }"""
    x, data = buffer("x", FLOAT64), np.array([8.0])
    function = ScalarFunction("root", "root", (FLOAT64,), FLOAT64, text, np.cbrt)
    run(HOST, {x: data}, [Store(x, ZERO, make("call", FLOAT64, (load(x, ZERO),), function))])
    assert data[0] == 2


def test_deep_expressions_do_not_recurse():
    value = load(X, ZERO)
    for step in range(1500):
        value = load(X, cast(value, N.dtype)) if step % 5 == 0 else value ^ 1
    got = np.zeros(1, np.int64)
    run(HOST, {X: np.array([1, 2, 0]), Y: got}, [Store(Y, ZERO, value)])
    assert got[0] == 1
    assert len(format_function(function_of([X, Y], [Store(Y, ZERO, value)]))) < 30000


@pytest.mark.parametrize(
    ("triple", "name", "rows", "width"),
    [
        (X86_64, "znver4", 6, 64),
        (X86_64, "skylake-avx512", 8, 48),
        (X86_64, "haswell", 6, 16),
        (AARCH64, "generic", 8, 12),
    ],
)
def test_a_register_tile_is_a_clean_loop(triple, name, rows, width):
    processor = processor_for(triple, name)
    a, b, c = (buffer(name, FLOAT32) for name in "abc")
    sums = tuple(variable(f"sum{row}", FLOAT32, width) for row in range(rows))
    right = load(b, STEP * width + lane(width))
    steps = [apply("fma", load(a, STEP * rows + r), right, s) for r, s in enumerate(sums)]
    body = [
        Assign(sums, (constant(0, FLOAT32),) * rows),
        For(STEP, N, (Assign(sums, tuple(steps)),)),
    ]
    body += [Store(c, row * width + lane(width), each) for row, each in enumerate(sums)]
    text = assembly(emit_functions([function_of([a, b, c, N], body)], processor), processor)
    blocks = re.split(r"\n\.LBB\w+:", text)
    (loop,) = [block for block in blocks if re.search("vfmadd|fmla", block)]
    products = rows * width * 4 // processor.vector_bytes
    assert len(re.findall("vfmadd|fmla", loop)) == products
    assert not re.search(r"\bsp\b|%rsp|vmovaps", loop)


def test_invariants_leave_loops():
    x, scale = buffer("x", FLOAT32), buffer("scale", FLOAT32)
    value = load(x, STEP) * apply("sqrt", load(scale, N))
    function = function_of([x, scale, N], [For(STEP, N, (Store(x, STEP, value),))])
    text = emit_functions([function], HOST)
    assert text.index("sqrt") < text.index("phi") < text.index("fmul")


def test_any_name_stays_a_name():
    name = '1 "é"\n} @x'
    position, total = axis(name, N), variable(name, INT64)
    body = [
        Comment(name),
        assign(total, constant(0, INT64)),
        For(position, N, (assign(total, total + 1),)),
    ]
    text = emit_functions([function_of([N, buffer(name, INT8)], body, name=name)], HOST)
    assert load_object(compile_object(text, HOST)).address(linker_name(name))


def test_compiling_from_threads_and_freeing():
    def double(number):
        got = np.zeros(1, np.int64)
        run(HOST, {Y: got, N: number}, [Store(Y, ZERO, cast(N + number, INT64))])
        return got[0]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(double, range(8))) == list(range(0, 16, 2))
    loaded = load_object(compile_object("@answer = global i64 42", HOST))
    with pytest.raises(KeyError, match="question"):
        loaded.address("question")
    engine = weakref.ref(loaded)
    del loaded
    gc.collect()
    assert engine() is None


def test_an_unknown_processor_is_refused(monkeypatch):
    monkeypatch.setenv("TDSL_CPU", "abacus")
    with pytest.raises(ValueError, match="unknown CPU 'abacus'"):
        host_processor()


def test_loops_print_like_python():
    x, total = buffer("x", FLOAT32), variable("total", FLOAT32, 8)
    offset = STEP + lane(8)
    row = load(x, offset, offset < N)
    step = (assign(total, total + row * row), Store(x, offset, total, offset < N))
    body = [assign(total, constant(0, FLOAT32)), For(STEP, N, step, step=8)]
    assert format_function(function_of([x, N], body)).splitlines() == [
        "def kernel(x: f32[:], n):",
        "    for unit in units:",
        "        total: f32x8 = 0.0",
        "        for i in range(0, n, 8):",
        "            v0 = x[i + lanes(8) if i + lanes(8) < n]",
        "            total = total + v0 * v0",
        "            x[i + lanes(8) if i + lanes(8) < n] = total",
    ]


def test_shared_parts_of_a_launch_are_printed_once():
    size = N
    for _ in range(40):
        size = minimum(size // 2 + 7, size % 9)
    launch = Launch(function_of([Y, N], []), (Y, size), size, ZERO, ZERO)
    program = LoopProgram("call", (Y,), (), (), (), (launch,))
    assert len(format_loops(program)) < 4000

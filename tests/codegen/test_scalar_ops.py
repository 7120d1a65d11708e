"""Every exact operation and cast, on special values, against NumPy's bits."""

import itertools

import numpy as np
import pytest

from tdsl.codegen.functions import emit_functions
from tdsl.codegen.host import AARCH64, processor_for
from tdsl.codegen.machine import assembly
from tdsl.ir.dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    INT64,
    TENSOR_DTYPES,
    UINT16,
    UINT64,
)
from tdsl.ir.expr.algebra import apply, cast, load
from tdsl.ir.expr.expression import axis, buffer, constant, lane
from tdsl.ir.expr.scalar_ops import SCALAR_OPS
from tdsl.ir.loops.statements import For, Store
from tests.codegen.kernels import each_processor, function_of, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def special_values(dtype):
    rng = np.random.default_rng(0)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.is_integer:
        powers = [(1 << n) + d for n in (3, 4, 5, 6, 7, 15, 24, 31, 53, 63) for d in (-1, 0, 1)]
        sizes = [0, 1, 2, 3, 5, 10, *powers, *map(int, rng.integers(0, 1 << 63, 6))]
        return np.unique(
            np.array([s * n % 2**64 for n in sizes for s in (1, -1)], "u8").astype(dtype.numpy)
        )
    sizes = [0, 0.1, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 127.9, 255.5, 65504, 65520, 1e10, 1e30, 1e300]
    sizes += [2.0**n + d for n in (22, 23, 24, 31, 51, 52, 63) for d in (-0.5, 0, 1)]
    sizes += [3e9, 1e19, 6e-8, 1e-39, 1.4e-45, 5e-324, np.inf, np.nan, *rng.uniform(0, 100, 6)]
    with np.errstate(all="ignore"):
        return np.array([sign * size for size in sizes for sign in (1.0, -1.0)]).astype(dtype.numpy)


def loop_of(formulas, dtype, arity, count, width):
    sources = [buffer(f"x{number}", dtype) for number in range(arity)]
    position = axis("i", count)
    offset = position + lane(width)
    values = [formula(*[load(each, offset) for each in sources]) for formula in formulas]
    targets = [buffer(f"y{number}", value.dtype) for number, value in enumerate(values)]
    stores = tuple(Store(*row) for row in zip(targets, [offset] * len(values), values, strict=True))
    return sources, targets, [For(position, constant(count), stores, step=width)]


def compute(processor, formulas, dtype, inputs, width):
    count = -(-len(inputs[0]) // width) * width
    sources, targets, body = loop_of(formulas, dtype, len(inputs), count, width)
    outputs = [np.zeros(count, target.dtype.numpy) for target in targets]
    arrays = [np.resize(each, count) for each in inputs] + outputs
    run(processor, dict(zip(sources + targets, arrays, strict=True)), body)
    return [output[: len(inputs[0])] for output in outputs]


def assert_same_bits(got, expected, inputs, label, where=True):
    assert got.dtype == expected.dtype, label
    bits = f"u{got.itemsize}"
    wrong = (got.view(bits) != expected.view(bits)) & ~((got != got) & (expected != expected))
    cases = [
        (*[each[at] for each in inputs], got[at], expected[at])
        for at in np.flatnonzero(wrong & where)[:5]
    ]
    assert not cases, label


def exact_ops(dtype):
    names = [op.name for op in SCALAR_OPS.values() if op.is_exact and dtype.kind in op.kinds]
    return [name for name in names if name != "where"]


def formula_of(name):
    return lambda *args: apply(name, *args[: SCALAR_OPS[name].arity])


def pairs_of(dtype):
    values = special_values(dtype)
    return [each.ravel() for each in np.meshgrid(values, values)]


@each_processor
@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize(
    "dtype", [each for each in TENSOR_DTYPES if each not in (FLOAT16, BFLOAT16)], ids=str
)
def test_exact_operations(processor, dtype, is_vector):
    inputs, names = pairs_of(dtype), exact_ops(dtype)
    width = processor.vector_bytes // max(dtype.bytes, 4) if is_vector else 1
    results = compute(processor, map(formula_of, names), dtype, inputs, width)
    for name, got in zip(names, results, strict=True):
        op = SCALAR_OPS[name]
        # Which of two equal zeros these return differs between NumPy's own loops.
        is_tie = name in ("maximum", "minimum", "nextafter") and (inputs[0] == 0) & (inputs[1] == 0)
        assert_same_bits(got, op.reference(*inputs[: op.arity]), inputs, name, ~np.asarray(is_tie))


@each_processor
@pytest.mark.parametrize("dtype", [INT8, UINT16, INT32, INT64, UINT64, FLOAT32], ids=str)
def test_constant_operands(processor, dtype):
    values = special_values(dtype)
    names = ["floor_divide", "remainder", "fmod", "maximum", "minimum"]
    names += [] if dtype.is_float else ["left_shift", "right_shift"]
    numbers = [0.0, 3.0, np.nan] if dtype.is_float else [0, 1, -1, 4, 7, -3, dtype.lowest]
    cases = [(name, constant(number, dtype)) for name in names for number in numbers]
    formulas = [lambda x, name=name, c=c: apply(name, x, c) for name, c in cases]
    results = compute(processor, formulas, dtype, [values], 4)
    for (name, number), got in zip(cases, results, strict=True):
        expected = SCALAR_OPS[name].reference(values, np.full_like(values, number.value))
        is_tie = name in ("maximum", "minimum") and (values == 0) & (number.value == 0)
        assert_same_bits(got, expected, [values], (name, number), ~np.asarray(is_tie))


@each_processor
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_float_division_near_whole_quotients(processor, dtype):
    rng = np.random.default_rng(1)
    divisor = (rng.standard_normal(20000) * 10.0 ** rng.integers(-40, 20, 20000)).astype(
        dtype.numpy
    )
    whole = np.floor(2.0 ** rng.uniform(0, dtype.bits * 0.9, 20000)).astype(dtype.numpy)
    goal = rng.choice([-np.inf, np.inf], 20000).astype(dtype.numpy)
    order = np.argsort(whole)  # so that whole vectors take the fast path
    dividend = np.where(
        rng.random(20000) < 0.5, whole * divisor, np.nextafter(whole * divisor, goal)
    )
    inputs, names = [dividend[order], divisor[order]], ["fmod", "remainder", "floor_divide"]
    results = compute(processor, map(formula_of, names), dtype, inputs, 4)
    for name, got in zip(names, results, strict=True):
        assert_same_bits(got, SCALAR_OPS[name].reference(*inputs), inputs, name)


@each_processor
@pytest.mark.parametrize("dtype", [INT8, UINT16, INT32, INT64], ids=str)
@pytest.mark.parametrize("width", [1, 8])
def test_integer_power(processor, dtype, width):
    base, exponent = inputs = pairs_of(dtype)
    formulas = [formula_of("power"), *[lambda x, _, n=n: apply("power", x, n) for n in (0, 1, 13)]]
    general, *fixed = compute(processor, formulas, dtype, inputs, width)
    reciprocal = np.where(abs(base) == 1, base ** (exponent & 1), 0)
    expected = np.where(exponent < 0, reciprocal, base ** np.maximum(exponent, 0))
    assert_same_bits(general, expected, inputs, "power")
    for number, got in zip((0, 1, 13), fixed, strict=True):
        assert_same_bits(got, base**number, inputs, number)


@each_processor
@pytest.mark.parametrize("width", [1, 8])
@pytest.mark.parametrize("source", TENSOR_DTYPES, ids=str)
def test_casts(processor, source, width):
    values = special_values(source)
    if source.bytes == 2:
        values = np.arange(1 << 16, dtype=np.uint16).view(source.numpy)
    elif source.is_float:
        # Halfway between neighbouring 16-bit floats, and just to either side.
        grids = [np.arange(0x7F80, dtype="u2").view(each.numpy) for each in (FLOAT16, BFLOAT16)]
        grid = np.concatenate([each.astype(source.numpy) for each in grids])
        ties = grid[1:] / 2 + grid[:-1] / 2
        values = np.concatenate([values, ties, np.nextafter(ties, 0), -np.nextafter(ties, np.inf)])
    elif source.bits > 16:
        ties = [(257 << shift) + nudge for shift in range(source.bits - 9) for nudge in (-1, 0, 1)]
        values = np.concatenate(
            [values, *[f(np.array(ties, source.numpy)) for f in (abs, np.negative)]]
        )
    formulas = [lambda x, dtype=dtype: cast(x, dtype) for dtype in TENSOR_DTYPES]
    results = compute(processor, formulas, source, [values], width)
    for dtype, got in zip(TENSOR_DTYPES, results, strict=True):
        in_range = True
        if source.is_float and dtype.is_integer:
            whole = np.trunc(values.astype(np.float64))
            in_range = (whole >= dtype.lowest) & (whole < float(dtype.highest + 1))
        assert_same_bits(got, values.astype(dtype.numpy), [values], dtype, in_range)


@each_processor
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_16_bit_floats(processor, dtype):
    inputs, names = pairs_of(dtype), ["add", "less", "signbit", "nextafter"]
    results = compute(processor, map(formula_of, names), dtype, inputs, 8)
    for name, got in zip(names, results, strict=True):
        op = SCALAR_OPS[name]
        is_tie = (inputs[0] == 0) & (inputs[1] == 0)
        assert_same_bits(got, op.reference(*inputs[: op.arity]), inputs, name, ~is_tie)


@each_processor
def test_a_multiply_and_an_add_are_not_contracted(processor):
    inputs = list(np.random.default_rng(2).standard_normal((3, 256)).astype(np.float32))
    (got,) = compute(processor, [lambda a, b, c: a * b + c], FLOAT32, inputs, 16)
    assert_same_bits(got, inputs[0] * inputs[1] + inputs[2], inputs, "a * b + c")


def test_everything_generates_for_arm_without_a_support_library():
    processor, functions = processor_for(AARCH64, "generic"), []
    for dtype in TENSOR_DTYPES:
        casts = [lambda x, _, target=target: cast(x, target) for target in TENSOR_DTYPES]
        ops = [] if dtype in (FLOAT16, BFLOAT16) else map(formula_of, exact_ops(dtype))
        sources, targets, body = loop_of(itertools.chain(casts, ops), dtype, 2, 64, 4)
        functions.append(function_of(sources + targets, body, name=f"of_{dtype.name}"))
    lines = assembly(emit_functions(functions, processor), processor).splitlines()
    assert {line.split()[1] for line in lines if line.startswith("\tbl\t")} == {"fmod", "fmodf"}

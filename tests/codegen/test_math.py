import math
import re

import numpy as np
import pytest

from benchmarks.accuracy import FUNCTIONS, compiled, llvm_text, samples, worst_errors
from tdsl.codegen.host import AARCH64, X86_64, architecture, host_processor, processor_for
from tdsl.codegen.machine import assembly
from tdsl.codegen.math import EXPANSIONS
from tdsl.ir.expr.scalar_ops import SCALAR_OPS

HOST = host_processor()
# AVX-512, FMA and plain SSE2 each get different code.
PROCESSORS = [HOST]
if architecture(HOST.triple) == "x86_64":
    lesser = ["x86-64", "haswell"] if HOST.has("avx512vl") else ["x86-64"]
    PROCESSORS += [processor_for(HOST.triple, name) for name in lesser]

each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])
each_processor = pytest.mark.parametrize("processor", PROCESSORS, ids=lambda each: each.name)


def test_every_inexact_operation_has_an_expansion():
    inexact = {name for name, op in SCALAR_OPS.items() if not op.is_exact}
    assert set(EXPANSIONS) == inexact - {"fma"}


@each_dtype
@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_4_ulp_with_the_right_nans_infinities_and_zeros(name, dtype):
    if dtype == "float64" and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("long double is no wider than float64 here")
    for error, arguments in worst_errors(name, dtype, PROCESSORS, 2000):
        assert error < 4, arguments


@each_dtype
@each_processor
def test_results_that_a_float_can_hold_are_exact(dtype, processor):
    def check(name, expected, *args):
        got = compiled(name, dtype, processor)(*args)
        np.testing.assert_array_equal(got, np.array(expected, dtype), err_msg=name)

    info = np.finfo(dtype)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    check("exp2", np.ldexp(1.0, exponents), exponents)
    check("log2", exponents, np.ldexp(1.0, exponents))
    tens = range(1 - info.maxexp * 3 // 10, info.maxexp * 3 // 10)
    check("log10", tens, [float(f"1e{k}") for k in tens])
    roots = np.arange(-256, 257) if dtype == "float32" else np.arange(-208_063, 208_064)
    check("cbrt", roots, roots**3)
    pairs = [(x, y) for x in range(-300, 301) for y in range(54) if abs(x) ** y < 2 << info.nmant]
    pairs += [(x * x, 0.5) for x in range(300)] + [(2, int(k)) for k in exponents]
    check("power", [x**y for x, y in pairs], *zip(*pairs, strict=True))
    check("hypot", [5, 13, 7], [3, -5, 0], [4, 12, -7])
    check("exp", [1, 0], [0, -math.inf])
    check("log", [0], [1])
    check("cos", [1, -1, 1], [0, math.pi, 2 * math.pi])
    check("sin", [1, -1], [math.pi / 2, -math.pi / 2])
    check("tanh", [1, -1, 1], [20, -20, math.inf])
    check("erf", [1, -1, 1], [6, -6, math.inf])
    check("sigmoid", [0, 0.5, 1], [-math.inf, 0, 40])


@each_dtype
@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf", "sigmoid"])
def test_bounded_functions_stay_within_one(name, dtype):
    """Or `asin(sin(x))` and `sqrt(1 - tanh(x) ** 2)` would be NaN."""
    near_peaks = np.linspace(-1e-3, 1e-3, 50_000) ** 3 * 1e6 + np.pi / 2 * np.arange(5)[:, None]
    x = np.concatenate([np.linspace(-20, 20, 400_000), near_peaks.ravel()])
    for processor in PROCESSORS:
        assert abs(compiled(name, dtype, processor)(x)).max() <= 1


@each_dtype
@pytest.mark.parametrize("name", ["exp", "log", "sin"])
def test_bits_depend_on_neither_the_width_nor_the_neighbours(name, dtype):
    with np.errstate(all="ignore"):
        x = np.random.default_rng(0).permutation(samples(name, dtype, 200)[0])
    expected = compiled(name, dtype, HOST, width=1)(x)
    for width in (2, 4, 8, 32):
        np.testing.assert_array_equal(compiled(name, dtype, HOST, width)(x), expected)


@each_dtype
@pytest.mark.parametrize("target", [(AARCH64, "generic"), (X86_64, "x86-64")], ids=str)
def test_no_function_calls_a_library(target, dtype):
    processor = processor_for(*target)
    for name in FUNCTIONS:
        code = assembly(
            llvm_text(name, dtype, processor, 16 // np.dtype(dtype).itemsize), processor
        )
        called = re.findall(r"^\s+(?:callq|bl)\s+(\S+)", code, re.MULTILINE)
        assert bool(called) == (name in ("sin", "cos", "tan")), name
        assert all(each.startswith("tdsl.fold_angle") for each in called), name

"""Measure each math function's worst error, in ULP, through generated machine code.

python benchmarks/accuracy.py [--samples N] [--processors NAME ...] [function ...]
"""

import argparse
import ctypes
import math
from collections.abc import Callable
from typing import Any

import mpmath
import numpy as np

from tdsl.codegen.functions import emit_functions
from tdsl.codegen.host import host_processor, processor_for
from tdsl.codegen.loader import load_object
from tdsl.codegen.machine import compile_object
from tdsl.codegen.math import EXPANSIONS
from tdsl.ir.device import Processor
from tdsl.ir.dtypes import FROM_NUMPY
from tdsl.ir.expr import algebra
from tdsl.ir.expr import expression as expr
from tdsl.ir.expr.scalar_ops import SCALAR_OPS
from tdsl.ir.loops import statements as loops

FUNCTIONS = [*EXPANSIONS, "rsqrt"]
WIDER = {"float32": np.float64, "float64": np.longdouble}
# In float64 these are compared with mpmath, which is slow, so they get fewer samples.
BY_MPMATH = {
    "erf": mpmath.erf,
    "gelu": lambda x: x * mpmath.ncdf(x),
    "gelu_tanh": lambda x: (
        x / (1 + mpmath.exp(-mpmath.sqrt(8 / mpmath.pi) * (x + x**3 * 44715 / 10**6)))
    ),
}


def arity(name: str) -> int:
    return 1 if name == "rsqrt" else SCALAR_OPS[name].arity


def llvm_text(name: str, dtype: str, processor: Processor, width: int) -> str:
    """A loop that applies the function to vectors of `width` lanes."""
    element = FROM_NUMPY[np.dtype(dtype)]
    output, *inputs = (expr.buffer(f"b{i}", element) for i in range(arity(name) + 1))
    count = expr.symbol("count")
    position = expr.axis("position", count)
    offset = position + expr.lane(width)
    args = [algebra.load(each, offset) for each in inputs]
    value = 1 / algebra.apply("sqrt", *args) if name == "rsqrt" else algebra.apply(name, *args)
    loop = loops.For(position, count, (loops.Store(output, offset, value),), step=width)
    function = loops.Function(
        "measured", (count, output, *inputs), expr.axis("unit", 1), (), (loop,)
    )
    return emit_functions([function], processor)


def compiled(name: str, dtype: str, processor: Processor, width: int = 0) -> Callable[..., Any]:
    """The function on 1-D arrays. By default a vector is a full register."""
    width = width or processor.vector_bytes // np.dtype(dtype).itemsize
    code = load_object(compile_object(llvm_text(name, dtype, processor, width), processor))
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 2, ctypes.c_void_p)

    def run(*arrays: Any) -> np.ndarray:
        size = len(arrays[0])
        padded = [np.pad(np.asarray(each, dtype), (0, -size % width)) for each in arrays]
        result = np.empty_like(padded[0])
        slots = np.array(
            [result.size, *(each.ctypes.data for each in (result, *padded))], np.uint64
        )
        signature(code.address("measured"))(slots.ctypes.data, 0, 1, None)
        return result[:size]

    return run


def special_values(dtype: str) -> np.ndarray:
    """The edges of the format and of the functions' domains, with their neighbours."""
    info = np.finfo(dtype)
    limits = np.array([info.smallest_subnormal, info.tiny, info.max], np.float64)
    whole = 2.0 ** (info.nmant + np.arange(-1, 3))
    edges = [0, 0.5, 0.75, 1, 1.5, 2, 3, 10, math.inf, math.nan, *limits, *limits**0.5, *whole]
    edges += [*np.log(limits), *np.log2(limits), math.log(info.max) + math.log(2)]
    values = np.array(edges).astype(dtype)
    values = np.concatenate([values, np.nextafter(values, 0), np.nextafter(values, np.inf)])
    return np.concatenate([values, -values])


def near_right_angles(dtype: str) -> np.ndarray:
    """For each exponent, floats that continued fractions put very near a multiple of pi / 2."""
    info, found = np.finfo(dtype), []
    with mpmath.workprec(info.maxexp + 200):
        for exponent in range(-info.nmant, info.maxexp - info.nmant):
            top, bottom = (
                int(mpmath.frac(2 ** mpmath.mpf(exponent + 1) / mpmath.pi) * 2**190),
                2**190,
            )
            before, last, convergents = 0, 1, []
            while top and last < 2 << info.nmant:
                convergents.append(last)
                before, last, top, bottom = last, bottom // top * last + before, bottom % top, top
            found += [math.ldexp(each, exponent) for each in convergents[-2:]]
    return np.array(found, dtype)


def samples(name: str, dtype: str, count: int, seed: int = 0) -> list[np.ndarray]:
    """About `count` arguments of each kind, and all the special ones."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)

    def signed(values: np.ndarray) -> np.ndarray:
        return values * rng.choice([-1, 1], len(values))

    def draw() -> np.ndarray:
        kinds = [
            rng.uniform(-1, 1, count),
            rng.uniform(-4, 4, count),
            rng.uniform(-1, 1, count) * rng.choice([15, 40, 1.1 * info.maxexp], count),
            signed(2 ** rng.uniform(-30, 40, count)),
            signed(1 + signed(2 ** rng.uniform(-info.nmant, 0, count))),
            np.frombuffer(rng.bytes(count * info.bits // 8), dtype) + 0,  # any bits; NaN is quiet
        ]
        return np.concatenate(kinds).astype(dtype)

    special, x = special_values(dtype), draw()
    if name in ("sin", "cos", "tan"):
        multiples = np.rint(2 ** rng.uniform(0, 40, count)) * (np.pi / 2)
        x = np.concatenate([x, signed(multiples), signed(near_right_angles(dtype))]).astype(dtype)
    if arity(name) == 1:
        return [np.concatenate([special, x])]
    pairs = [[each.ravel() for each in np.meshgrid(special, special)], (x, rng.permutation(draw()))]
    if name == "power":  # results over the whole range, from any base and from whole exponents
        y = rng.uniform(-1.1, 1.1, len(x)) * info.maxexp / np.log2(abs(x))
        pairs += [(abs(x), y), (x, np.rint(y))]
    else:
        pairs += [(x, x * rng.uniform(-3, 3, len(x)))]
    return [np.concatenate(column).astype(dtype) for column in zip(*pairs, strict=True)]


def reference(name: str, *args: np.ndarray) -> np.ndarray:
    """The function in the next wider float type."""
    dtype = args[0].dtype.name
    x, *rest = (each.astype(WIDER[dtype]) for each in args)
    if name == "rsqrt":
        return 1 / np.sqrt(x)
    if name in ("sigmoid", "silu"):
        return (1 if name == "sigmoid" else np.maximum(x, -1e4)) / (1 + np.exp(-x))
    result = SCALAR_OPS[name].reference(x, *rest)
    if dtype == "float64" and name in BY_MPMATH:
        with mpmath.workprec(100):
            for i in np.flatnonzero((abs(x) < 50) & (x != 0)):
                fraction, exponent = mpmath.frexp(BY_MPMATH[name](mpmath.mpf(args[0][i])))
                result[i] = np.ldexp(np.longdouble(str(fraction)), exponent)
    return result


def errors(name: str, args: list[np.ndarray], got: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """In ULP of the exact result. A wrong NaN, infinity or sign of zero is infinitely wrong."""
    info, size, rounded = np.finfo(got.dtype), abs(exact), exact.astype(got.dtype)
    if name == "logaddexp":  # max(x, y) + log1p(...) may cancel, in float64 for either type
        term = np.nan_to_num(exact - np.maximum(*args))
        size = np.maximum(size, term * np.finfo(np.float64).eps / info.eps)
    exponent = np.frexp(np.clip(size, info.tiny, info.max))[1]
    error = abs(got - exact) / np.ldexp(np.ones_like(exact), exponent - 1 - info.nmant)
    error[(got == rounded) & np.isinf(got)] = 0
    error[np.isnan(error) | ((got == 0) & (np.signbit(got) != np.signbit(exact)))] = np.inf
    error[np.isnan(got) & np.isnan(exact)] = 0
    return error


@np.errstate(all="ignore")
def worst_errors(
    name: str, dtype: str, processors: list[Processor], count: int
) -> list[tuple[float, list[float]]]:
    """For each processor, the largest error and the arguments that gave it."""
    if dtype == "float64" and name in BY_MPMATH:
        count //= 20
    args = samples(name, dtype, count)
    exact, found = reference(name, *args), []
    for processor in processors:
        error = errors(name, args, compiled(name, dtype, processor)(*args), exact)
        found.append((float(error.max()), [float(each[error.argmax()]) for each in args]))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", default=FUNCTIONS)
    parser.add_argument("--samples", type=int, default=400_000, help="of each kind")
    parser.add_argument("--processors", nargs="+", default=["host", "x86-64"], help="LLVM's names")
    parser.add_argument("--where", action="store_true", help="show the worst arguments too")
    options = parser.parse_args()
    host = host_processor()
    processors = [
        host if n == "host" else processor_for(host.triple, n) for n in options.processors
    ]
    heads = [f"{dtype}, {name}" for dtype in WIDER for name in options.processors]
    print("| Function |", " | ".join(heads), "|\n| --- |" + " ---: |" * len(heads))
    for name in options.functions:
        cells = [
            f"{error:.2f}" + (f" at {args}" if options.where else "")
            for dtype in WIDER
            for error, args in worst_errors(name, dtype, processors, options.samples)
        ]
        print(f"| `{name}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()

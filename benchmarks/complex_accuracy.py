"""The worst error of each complex function, in ULP of the larger part of its exact result.

    python benchmarks/complex_accuracy.py

The reference is NumPy in `clongdouble`, so this needs a platform where that is wider than double.
"""

import numpy as np

import tdsl

NAMES = (
    *("square", "reciprocal", "abs", "sign", "sqrt", "exp", "expm1", "log", "log2", "log10"),
    *("log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh"),
    *("asin", "acos", "atan", "asinh", "acosh", "atanh"),
)
COUNT = 4000


def arguments(dtype):
    """Around 0 and around 1, on scales from 1e-3 to 10."""
    rng = np.random.default_rng(0)
    z = (rng.normal(size=COUNT) + 1j * rng.normal(size=COUNT)) * 10 ** rng.uniform(-3, 1, COUNT)
    return np.concatenate([z, 1 + z]).astype(dtype)


def worst(name, dtype):
    z = arguments(dtype)
    wide = z.astype(np.clongdouble)
    exact = np.log(1 + wide) if name == "log1p" else getattr(np, name)(wide)
    error = getattr(tdsl, name)(z) - exact
    size = np.maximum(abs(exact.real), abs(exact.imag)).astype(z.real.dtype)
    return float((np.maximum(abs(error.real), abs(error.imag)) / np.spacing(size)).max())


if __name__ == "__main__":
    for name in NAMES:
        print(f"| `{name}` | {worst(name, 'complex64'):.1f} | {worst(name, 'complex128'):.1f} |")

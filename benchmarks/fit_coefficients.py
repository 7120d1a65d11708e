"""Fit the math functions' polynomials and write tdsl/codegen/math/coefficients.py.

Each is a minimax fit, against mpmath, whose weight makes it the whole function's relative error.
Run `python benchmarks/fit_coefficients.py`; it prints each fit's error in units of 2**-precision.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np

mp.mp.dps = 70
NODES = 240
TARGET = Path(__file__).parents[1] / "tdsl/codegen/math/coefficients.py"


class Fit(NamedTuple):
    """Minimize the largest `weight(x, f) * |P(x) / Q(x) - f|`, where `f = function(x)`."""

    function: Callable[[Any], Any]
    weight: Callable[[Any, Any], Any]
    low: float
    high: float
    terms: int  # of P
    divisor_terms: int = 1  # of Q, which starts with 1


def odd(function: Callable[[Any], Any], high: float, terms: int) -> Fit:
    """function(x) = x + x**3 * P(x**2), to a relative error."""
    rest = lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z  # noqa: E731
    return Fit(rest, lambda z, f: z / (1 + z * f), 0, high**2, terms)


def fits(single: bool) -> dict[str, Fit]:
    def pick(if_single: Any, if_double: Any) -> Any:
        return if_single if single else if_double

    def hazard(x: Any) -> Any:
        return mp.exp(-x * x / 2) / mp.ncdf(-x)

    half = 0.3467  # a little over log(2) / 2
    table = {
        "exp": Fit(lambda r: mp.expm1(r) / r, lambda r, f: r / mp.exp(r), -half, half, pick(5, 11)),
        "expm1": Fit(lambda r: (mp.expm1(r) - r) / r**2, lambda r, f: r, -half, half, pick(5, 11)),
        "tanh": odd(mp.tanh, half / 2, pick(2, 6)),
        # Past pi / 2 and pi / 4, because a large angle's multiple of pi is found roughly.
        "sin": odd(mp.sin, 1.585, pick(4, 8)),
        "tan": odd(mp.tan, 0.795, pick(2, 3))._replace(divisor_terms=pick(2, 4)),
        "asin": odd(mp.asin, 0.5, pick(5, 12)),
        "atan": odd(mp.atan, 1, pick(8, 20)),
        "cbrt": Fit(mp.cbrt, lambda x, f: 1 / f, 0.375, 3, 6),
        "gelu": Fit(
            lambda x: (hazard(x) - 2) / x - float(pick(np.float32, float)(mp.sqrt(2 * mp.pi))),
            lambda x, f: x / hazard(x),
            0,
            pick(14.6, 38.8),
            *pick((4, 5), (10, 11)),
        ),
    }
    if single:
        table["log"] = Fit(lambda f: (mp.log1p(f) - f) / f**2, lambda f, _: f, -0.25, 0.5, 8)
        # Weighted towards the far end, where erf must come out as exactly 1.
        table["erf"] = Fit(
            lambda x: x * mp.erfc(x) / mp.erf(x),
            lambda x, f: (1 + (x / 3) ** 6) / (x + f),
            0,
            4,
            6,
            9,
        )
    else:
        table["atanh"] = odd(mp.atanh, 0.2, 7)
        table["atanh_tail"] = Fit(
            lambda z: (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2,
            lambda z, f: z * z,
            0,
            0.04,
            8,
        )
        table["erf"] = Fit(lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, lambda z, f: 1, 0, 1, 12)
        table["erfc"] = Fit(
            lambda x: mp.erfc(x) * mp.exp(x * x), lambda x, f: mp.exp(-x * x), 1, 6, 6, 7
        )
    return table


def minimax(basis: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Lawson's iteration: least squares, with weight moving to where the error is largest."""
    weights = np.ones(NODES)
    for _ in range(150):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(basis * root[:, None], wanted * root)[0]
        weights *= abs(basis @ solution - wanted) + 1e-300
        weights = weights / weights.max() + 1e-12
    return solution


def solve(fit: Fit, scalar_type: type) -> tuple[list[float], list[float], float]:
    """P, Q and the error. Coefficients are rounded one by one, refitting those that remain."""
    angles = (np.arange(NODES) + 0.5) * np.pi / NODES
    x = np.array([mp.mpf(t) for t in fit.low + (fit.high - fit.low) * np.sin(angles / 2) ** 2])
    f = np.array([fit.function(each) for each in x])
    weight = np.array([abs(fit.weight(*pair)) for pair in zip(x, f, strict=True)])
    # An unknown is (power, is in Q). Low powers matter most: they come last and are rounded first.
    unknowns = [(k, False) for k in range(fit.terms)]
    unknowns = sorted(unknowns + [(k, True) for k in range(1, fit.divisor_terms)], reverse=True)
    powers = np.array([x**k for k, _ in unknowns])
    in_divisor = np.array([flag for _, flag in unknowns])
    columns = np.where(in_divisor[:, None], -f * powers, powers)  # P - f * Q is linear in them
    values = np.array([mp.mpf(0)] * len(unknowns))

    def residual() -> np.ndarray:
        return (f - values @ columns) * weight / divisor

    def improve(count: int) -> None:
        step = minimax(basis[:count].astype(float).T, residual().astype(float))
        values[:count] += step @ recipes[:count, :count]

    for _ in range(6 if fit.divisor_terms > 1 else 1):
        divisor = 1 + (values * in_divisor) @ powers
        # Powers are nearly parallel. Made orthonormal, they can be solved for in float64.
        basis, recipes = columns * (weight / divisor), np.eye(len(unknowns), dtype=object)
        for i in range(len(unknowns)):
            overlaps = basis[:i] @ basis[i]
            basis[i] -= overlaps @ basis[:i]
            recipes[i] -= overlaps @ recipes[:i]
            norm = mp.sqrt(basis[i] @ basis[i])
            basis[i], recipes[i] = basis[i] / norm, recipes[i] / norm
        improve(len(unknowns))
    for count in range(len(unknowns), 0, -1):
        improve(count)
        values[count - 1] = mp.mpf(float(scalar_type(values[count - 1])))
    divisor = 1 + (values * in_divisor) @ powers
    error = float(max(abs(residual()))) / np.finfo(scalar_type).epsneg
    rounded = values.astype(float)
    return rounded[~in_divisor][::-1].tolist(), [1.0, *rounded[in_divisor][::-1].tolist()], error


def main() -> None:
    lines = [
        '"""Minimax coefficients, lowest power first, from benchmarks/fit_coefficients.py."""',
        "",
        "# fmt: off",
        "COEFFICIENTS: dict[tuple[str, int], tuple[float, ...]] = {",
    ]
    for scalar_type, bits in ((np.float32, 32), (np.float64, 64)):
        for name, fit in fits(bits == 32).items():
            dividend, divisor, error = solve(fit, scalar_type)
            print(f"{name:10} float{bits} {error:.3g}")
            for label, values in ((name, dividend), (f"{name}_divisor", divisor)):
                if len(values) > 1:
                    words = [f"{scalar_type(value)!s}," for value in values]
                    step = 5 if bits == 32 else 3
                    rows = [" ".join(words[i : i + step]) for i in range(0, len(words), step)]
                    lines += [f'    ("{label}", {bits}): (', *(" " * 8 + r for r in rows), "    ),"]
    TARGET.write_text("\n".join([*lines, "}", ""]))


if __name__ == "__main__":
    main()

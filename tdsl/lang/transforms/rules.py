"""Derivatives of the library functions that cannot be had from how they are computed.

While something is being differentiated, a function that is named here is replaced. Most get a
formula, which takes the result's cotangent `g`, the result `y` and the operands, and gives the
operands' cotangents. It is written in the library's own functions, so it can be differentiated.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr.algebra import cast
from tdsl.lang.numpy import elementwise
from tdsl.lang.numpy.reductions import sum_to_size
from tdsl.lang.tracer.context import is_differentiating
from tdsl.lang.tracer.library import FUNCTIONS
from tdsl.lang.tracer.primitives import as_tensor, iota
from tdsl.lang.tracer.symbolic import number
from tdsl.lang.tracer.tensor import Tensor
from tdsl.lang.transforms import trees
from tdsl.lang.transforms.custom import with_rule

Function: TypeAlias = Callable[..., Any]


def derive(name: str, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`function(*args, **kwargs)`, in a form that can be differentiated if it has one."""
    replacement = is_differentiating() and _REPLACEMENTS.get(name)
    return replacement(function, *args, **kwargs) if replacement else function(*args, **kwargs)


def _by_formula(
    formula: Function, function: Function, args: Sequence[Any], fixed: Sequence[int] = ()
) -> Any:
    """A derivative by one of the `fixed` operands has to go through the function itself."""

    def forward(*given: Any) -> Any:
        again = partial(_by_formula, formula, function, given, fixed)
        result = again() if is_differentiating() else function(*given)
        return result, (result, *given)

    def backward(*given: Any) -> list[Any]:
        (y, *operands), g = given[-2:]
        varying = [x for k, x in enumerate(operands) if k not in fixed]
        return list(map(_fitted, formula(g, y, *operands), varying))

    return with_rule("a library function", forward, backward, args, fixed)


def _fitted(gradient: Any, operand: Any) -> Any:
    x = as_tensor(operand)
    return sum_to_size(gradient if x.element.is_complex else gradient.real, x.shape)


def _elementwise(*slopes: Function | None) -> Function:
    """From the partial derivative by each operand, given the result and the operands."""

    def formula(g: Tensor, y: Tensor, *operands: Any) -> list[Tensor]:
        return [g * slope(y, *map(as_tensor, operands)) for slope in slopes if slope]

    def replacement(function: Function, *args: Any, **kwargs: Any) -> Any:
        if len(args) != len(slopes) or kwargs.get("out") is not None or "where" in kwargs:
            return function(*args, **kwargs)
        given = [as_tensor(each) if isinstance(each, list | tuple) else each for each in args]
        fixed = [k for k, slope in enumerate(slopes) if slope is None]
        return _by_formula(formula, partial(function, **kwargs), given, fixed)

    return replacement


def _nonzero(x: Any) -> Any:
    return np.where(x == 0, 1, x)


# The formulas for these have special cases, as on the real axis, that are right only in value.
_HOLOMORPHIC: dict[str, Function] = {
    "divide": _elementwise(lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    "power": _elementwise(
        lambda y, a, b: b * np.where(b == 0, 1, a) ** (b - 1),
        lambda y, a, b: y * np.log(_nonzero(a)),
    ),
    "reciprocal": _elementwise(lambda y, z: -y * y),
    "sqrt": _elementwise(lambda y, z: 0.5 / y),
    "exp": _elementwise(lambda y, z: y),
    "exp2": _elementwise(lambda y, z: y * math.log(2)),
    "expm1": _elementwise(lambda y, z: y + 1),
    "log": _elementwise(lambda y, z: 1 / z),
    "log2": _elementwise(lambda y, z: 1 / (z * math.log(2))),
    "log10": _elementwise(lambda y, z: 1 / (z * math.log(10))),
    "log1p": _elementwise(lambda y, z: 1 / (1 + z)),
    "sin": _elementwise(lambda y, z: np.cos(z)),
    "cos": _elementwise(lambda y, z: -np.sin(z)),
    "tan": _elementwise(lambda y, z: 1 + y * y),
    "sinh": _elementwise(lambda y, z: np.cosh(z)),
    "cosh": _elementwise(lambda y, z: np.sinh(z)),
    "tanh": _elementwise(lambda y, z: (1 - y) * (1 + y)),
    "asin": _elementwise(lambda y, z: 1 / np.cos(y)),
    "acos": _elementwise(lambda y, z: -1 / np.sin(y)),
    "atan": _elementwise(lambda y, z: 1 / (1 + z * z)),
    "asinh": _elementwise(lambda y, z: 1 / np.cosh(y)),
    "acosh": _elementwise(lambda y, z: 1 / np.sinh(y)),
    "atanh": _elementwise(lambda y, z: 1 / ((1 - z) * (1 + z))),
}


def _special(name: str, *args: Any) -> Any:
    """The program has called one of SciPy's functions, so they are there."""
    return getattr(sys.modules["scipy.special._ufuncs"], name)(*args)


def _digammas(x: Any, total: Any) -> Any:
    return _special("psi", x) - _special("psi", total)


def _gamma_density(a: Any, x: Any) -> Any:
    return np.exp(_special("xlogy", a - 1, x) - x - _special("gammaln", a))


def _neighbours(name: str, sign: int, scale: float) -> Function:
    """Of a Bessel function of any order."""
    return _elementwise(
        None, lambda y, v, x: scale * (_special(name, v - 1, x) + sign * _special(name, v + 1, x))
    )


_ROOT_PI, _ROOT_TAU = math.sqrt(math.pi), math.sqrt(2 * math.pi)
_SPECIAL: dict[str, Function] = {
    "erfc": _elementwise(lambda y, x: -2 / _ROOT_PI * np.exp(-x * x)),
    "erfcx": _elementwise(lambda y, x: 2 * x * y - 2 / _ROOT_PI),
    "erfinv": _elementwise(lambda y, x: _ROOT_PI / 2 * np.exp(y * y)),
    "erfcinv": _elementwise(lambda y, x: -_ROOT_PI / 2 * np.exp(y * y)),
    "ndtr": _elementwise(lambda y, x: np.exp(-0.5 * x * x) / _ROOT_TAU),
    "log_ndtr": _elementwise(lambda y, x: np.exp(-0.5 * x * x - y) / _ROOT_TAU),
    "ndtri": _elementwise(lambda y, x: _ROOT_TAU * np.exp(0.5 * y * y)),
    "logit": _elementwise(lambda y, x: 1 / (x * (1 - x))),
    "log_expit": _elementwise(lambda y, x: elementwise.sigmoid(-x)),
    "log1p": _elementwise(lambda y, x: 1 / (1 + x)),
    "expm1": _elementwise(lambda y, x: y + 1),
    "entr": _elementwise(lambda y, x: -1 - np.log(x)),
    "rel_entr": _elementwise(lambda y, p, q: np.log(p / q) + 1, lambda y, p, q: -p / q),
    "kl_div": _elementwise(lambda y, p, q: np.log(p / q), lambda y, p, q: 1 - p / q),
    "xlogy": _elementwise(
        lambda y, a, x: np.log(x), lambda y, a, x: a / np.where(a == 0, _nonzero(x), x)
    ),
    "xlog1py": _elementwise(
        lambda y, a, x: np.log1p(x), lambda y, a, x: a / np.where(a == 0, _nonzero(1 + x), 1 + x)
    ),
    "gamma": _elementwise(lambda y, x: y * _special("psi", x)),
    "gammaln": _elementwise(lambda y, x: _special("psi", x)),
    "loggamma": _elementwise(lambda y, x: _special("psi", x)),
    "psi": _elementwise(lambda y, x: _special("_zeta", 2.0, x)),
    "_zeta": _elementwise(None, lambda y, s, x: -s * _special("_zeta", s + 1, x)),
    "beta": _elementwise(
        lambda y, a, b: y * _digammas(a, a + b), lambda y, a, b: y * _digammas(b, a + b)
    ),
    "betaln": _elementwise(
        lambda y, a, b: _digammas(a, a + b), lambda y, a, b: _digammas(b, a + b)
    ),
    "gammainc": _elementwise(None, lambda y, a, x: _gamma_density(a, x)),
    "gammaincc": _elementwise(None, lambda y, a, x: -_gamma_density(a, x)),
    "exp1": _elementwise(lambda y, x: -np.exp(-x) / x),
    "expi": _elementwise(lambda y, x: np.exp(x) / x),
    "i0": _elementwise(lambda y, x: _special("i1", x)),
    "i1": _elementwise(lambda y, x: (_special("i0", x) + _special("iv", 2.0, x)) / 2),
    "i0e": _elementwise(lambda y, x: _special("i1e", x) - np.sign(x) * y),
    "i1e": _elementwise(
        lambda y, x: (_special("i0e", x) + _special("ive", 2.0, x)) / 2 - np.sign(x) * y
    ),
    "j0": _elementwise(lambda y, x: -_special("j1", x)),
    "j1": _elementwise(lambda y, x: (_special("j0", x) - _special("jv", 2.0, x)) / 2),
    "k0": _elementwise(lambda y, x: -_special("k1", x)),
    "k1": _elementwise(lambda y, x: -_special("k0", x) - y / x),
    "jv": _neighbours("jv", -1, 0.5),
    "yv": _neighbours("yv", -1, 0.5),
    "iv": _neighbours("iv", 1, 0.5),
    "kv": _neighbours("kv", 1, -0.5),
}


def _ordered(function: Function, x: Tensor, *places: Any, axis: int = -1, **_: Any) -> Any:
    """A sort or a partition is a gather. Equal elements keep their order."""
    (values,) = function(x, *places)
    if not x.element.is_inexact:
        return [values]
    argsort = partial(FUNCTIONS["argsort"], axis=axis, stable=True)
    at = argsort(x)
    if places:  # only NumPy knows how it leaves the two sides
        at = np.take_along_axis(at, argsort(argsort(values)), axis)
    return [np.take_along_axis(x, at, axis)]


def _fourier(function: Function, x: Tensor, *counts: Any, name: str, axes: Any, norm: Any) -> Any:
    """Each transform is its own transpose, but for how it pads, crops and mirrors."""
    last = name.removesuffix("n")
    names = ["ifft" if last[0] == "i" else "fft"] * (len(axes) - 1) + [last]
    points = [number(cast(each.node.value, INDEX)) for each in counts]
    steps = list(zip(names, axes, points, strict=True))

    def formula(g: Any, y: Any, x: Tensor) -> list[Any]:
        for each, axis, n in steps[::-1] if last in ("irfft", "hfft") else steps:
            g = FUNCTIONS[f"fft.{_TRANSPOSES[each]}"](np.moveaxis(g, axis, -1), n, norm=norm)
            if each in ("irfft", "hfft"):
                at = iota(g.extents[-1:], lambda i: i)
                g = np.where((at == 0) | (2 * at == n), g, 2 * g)
            g = g[..., : x.shape[axis]]
            g = np.pad(g, [*[(0, 0)] * (g.ndim - 1), (0, x.shape[axis] - g.shape[-1])])
            g = np.moveaxis(g, -1, axis)
        return [g]

    if len(set(axes)) < len(axes):
        return function(x, *counts)
    return [_by_formula(formula, lambda x: function(x, *counts)[0], [x])]


_TRANSPOSES = {"fft": "fft", "ifft": "ifft", "rfft": "fft", "ihfft": "ifft"}
_TRANSPOSES |= {"irfft": "ihfft", "hfft": "rfft"}


def _of_matrices(name: str, function: Function, *matrices: Any, **options: Any) -> Any:
    from tdsl.lang.transforms import matrix_rules  # it needs the factorizations, as few programs do

    def formula(g: Any, *known: Any) -> list[Any]:
        found = getattr(matrix_rules, name)(trees.map_leaves(np.conj, g), *known, **options)
        return list(map(np.conj, trees.leaves(found)))

    given = list(map(as_tensor, matrices))
    if not any(each.element.is_inexact for each in given):
        return function(*given, **options)
    return _by_formula(formula, partial(function, **options), given)


def _of_matrix(name: str, function: Function, a: Any, **options: Any) -> Any:
    return _of_matrices(name, function, a, **options)


def _solve(function: Function, a: Any, b: Any) -> Any:
    # A vector is made a matrix first, and comes back here.
    return function(a, b) if as_tensor(b).ndim == 1 else _of_matrices("solve", function, a, b)


def _eigh(function: Function, a: Any, UPLO: str = "L") -> Any:
    return _of_matrices("eigh", function, a, UPLO=UPLO)


def _qr(function: Function, a: Any, mode: str = "reduced") -> Any:
    x = as_tensor(a)
    if mode not in ("reduced", "r") or x.ndim < 2 or x.shape[-2] < x.shape[-1]:
        return function(x, mode)
    factors = _of_matrices("qr", function, x)
    return factors[1] if mode == "r" else factors


def _svd(
    function: Function,
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
) -> Any:
    x = as_tensor(a)
    found = _of_matrices("svd", function, x, full_matrices=False, hermitian=hermitian)
    if not compute_uv:
        return found[1]
    if full_matrices and x.shape[-2] != x.shape[-1]:  # the further vectors are arbitrary
        return function(x, hermitian=hermitian)._replace(S=found[1])
    return found


_REPLACEMENTS: dict[str, Function] = {
    **{f"complex {name}": each for name, each in _HOLOMORPHIC.items()},
    **{f"scipy.special.{name}": each for name, each in _SPECIAL.items()},
    **{f"numpy.fft.{name}{n}": _fourier for name in _TRANSPOSES for n in ("", "n")},
    **{f"linalg.{x}": partial(_of_matrix, x) for x in ("inv", "det", "slogdet", "cholesky")},
    "numpy.sort": _ordered,
    "numpy.partition": _ordered,
    "linalg.solve": _solve,
    "linalg.eigh": _eigh,
    "linalg.eigvalsh": lambda _, *args, **kwargs: FUNCTIONS["linalg.eigh"](*args, **kwargs)[0],
    "linalg.qr": _qr,
    "linalg.svd": _svd,
}

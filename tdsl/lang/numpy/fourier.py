"""Discrete Fourier transforms. A short one is a matrix product, and NumPy does a long one."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tdsl.ir.dtypes import FLOAT64, DType, complex_of
from tdsl.ir.errors import DTypeError, ShapeError
from tdsl.ir.expr.expression import ZERO, Expr
from tdsl.lang.numpy.creation import arange, zeros
from tdsl.lang.numpy.elementwise import sqrt, where
from tdsl.lang.numpy.joining import with_item
from tdsl.lang.numpy.library_calls import call_library, call_ufunc_loop
from tdsl.lang.numpy.movement import roll
from tdsl.lang.numpy.views import moveaxis
from tdsl.lang.tracer.context import DomainError, decide
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import ArrayLike, as_dtype, as_tensor, cast, fresh
from tdsl.lang.tracer.shapes import as_sequence, extent, normalize_axis
from tdsl.lang.tracer.symbolic import number
from tdsl.lang.tracer.tensor import Tensor

_LONGEST_PRODUCT = 32  # up to here, n * n fused terms cost less than a call and its copies
_ROWS_AT_ONCE = 16  # pocketfft works out its twiddle factors in each call, and has rows in lanes
_OF_REALS, _TO_REALS = ("rfft", "ihfft"), ("irfft", "hfft")


def _result_dtype(name: str, x: Tensor) -> DType:
    if name in _OF_REALS and x.element.is_complex:
        raise DTypeError("the input must be real; use fft for complex numbers")
    sample = np.zeros(2, np.float32 if x.dtype.kind == "V" else x.dtype)
    return as_dtype(getattr(np.fft, name)(sample).dtype)


def _points(name: str, length: Expr, n: Any) -> Expr:
    default = 2 * (length - 1) if name in _TO_REALS else length
    points = extent(default if n is None else n)
    if points is ZERO:
        raise ShapeError("a transform needs at least one point")
    return points


def _result_length(name: str, points: Expr) -> Expr:
    return extent(points // 2 + 1) if name in _OF_REALS else points


def _product(name: str, x: Tensor, n: int, axis: int, norm: str | None) -> Tensor:
    dtype, transform = _result_dtype(name, x), getattr(np.fft, name)
    x = moveaxis(x, axis, -1)[..., : n // 2 + 1 if name in _TO_REALS else n]
    x = x if x.element.is_complex else cast(x, dtype.part)
    basis = np.eye(operator.index(x.shape[-1]))

    def matrix(rows: Any) -> Tensor:
        return as_tensor(transform(rows, n, norm=norm).astype(dtype.numpy))

    if name in _TO_REALS and x.element.is_complex:  # which is linear only in each part
        result = x.real @ matrix(basis) + x.imag @ matrix(1j * basis)
    else:
        result = x @ matrix(basis)
    return moveaxis(result, -1, axis)


def _by_numpy(
    array: Any, *points: Any, name: str, axes: Any, norm: str | None, out: Any = None
) -> Any:
    lengths = list(map(int, points))
    given = (lengths, axes) if name.endswith("n") else (lengths[0], axes[0])
    return getattr(np.fft, name)(
        array, *given, norm, out if name in ("fft", "ifft", "rfft", "irfft") else None
    )


def _by_loop(x: Tensor, name: str, axis: int, points: Expr, norm: Any, part: DType) -> Any:
    """One axis, by the loop of pocketfft that NumPy would call; or None."""
    if points.is_dynamic:
        return None
    loop = {"ihfft": "rfft", "hfft": "irfft"}.get(name, name)
    if loop == "rfft":
        loop += "_n_even" if decide((points % 2).equals(0)) else "_n_odd"
    n, is_inverse = as_tensor(number(points), part), name[0] == "i"
    is_scaled = (norm == "forward") != is_inverse
    factor = 1 / sqrt(n) if norm == "ortho" else 1 / n if is_scaled else as_tensor(1, part)
    x = cast(x.conj() if name == "hfft" else x, part if name in _OF_REALS else complex_of(part))
    length = _result_length(name, points)
    outline = with_item(x.extents, axis, length), part if name in _TO_REALS else complex_of(part)
    found = call_ufunc_loop(
        f"numpy.fft.{name}",
        getattr(getattr(np.fft, "_pocketfft_umath", None), loop, None),
        [x, factor, as_tensor(number(length))],
        [outline],
        [(axis,), (), (axis,)],
        at_once=_ROWS_AT_ONCE,
    )
    return found and (found[0].conj() if name == "ihfft" else found[0])


def _transform(
    name: str, x: Tensor, sizes: Sequence[Any], axes: Sequence[int], norm: Any
) -> Tensor:
    """`name` is the transform of the last of `axes`. The others get a complex one."""
    if norm not in (None, "backward", "ortho", "forward"):
        raise DomainError(f"norm must be 'backward', 'ortho' or 'forward', not {norm!r}")
    names = ["ifft" if name[0] == "i" else "fft"] * (len(axes) - 1) + [name]
    steps = [
        (each, axis, _points(each, x.extents[axis], n))
        for each, axis, n in zip(names, axes, sizes, strict=True)
    ]
    steps = steps if name in _TO_REALS else steps[::-1]
    shape, dtype = list(x.extents), _result_dtype(name, x)
    for each, axis, points in steps:
        shape[axis] = _result_length(each, points)
    if ZERO in x.extents:
        return zeros(shape, dtype)
    lengths = [*(points for *_, points in steps), *(x.extents[axis] for axis in axes)]
    if all(not n.is_dynamic and decide(n <= _LONGEST_PRODUCT) for n in lengths):
        for each, axis, points in steps:
            x = _product(each, x, operator.index(number(points)), axis, norm)
        return fresh(cast(x, dtype))
    x = x if x.dtype.kind != "V" else cast(x, dtype.part)
    counts = [as_tensor(number(points)) for *_, points in steps]
    inputs = [x, *(counts if name in _TO_REALS else counts[::-1])]
    name += "n" * (len(axes) > 1)
    options = {"name": name, "axes": tuple(axes), "norm": norm}

    def natively(x: Any, *_: Tensor) -> list[Tensor] | None:
        for step in steps:
            if (x := _by_loop(x, *step, norm, dtype.part)) is None:
                return None
        return [x]

    outline = [(tuple(shape), dtype)]
    return call_library(f"numpy.fft.{name}", _by_numpy, inputs, outline, natively, **options)[0]


def _published(function: Any, name: str, doc: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return library(f"fft.{name}")(function)


def _along_one(name: str, doc: str) -> Any:
    def function(a: ArrayLike, n: Any = None, axis: int = -1, norm: str | None = None) -> Tensor:
        x = as_tensor(a)
        return _transform(name, x, [n], [normalize_axis(axis, x.ndim)], norm)

    return _published(function, name, doc)


def _along_several(name: str, default: tuple[int, ...] | None) -> Any:
    def function(
        a: ArrayLike, s: Any = None, axes: Any = default, norm: str | None = None
    ) -> Tensor:
        x = as_tensor(a)
        if axes is None:
            axes = range(x.ndim) if s is None else range(-len(s), 0)
        sizes = [None] * len(axes) if s is None else list(s)
        if len(sizes) != len(axes):
            raise ShapeError(f"there are {len(sizes)} lengths for {len(axes)} axes")
        axes = [normalize_axis(each, x.ndim) for each in axes]
        sizes = [
            x.shape[k] if n is not None and n == -1 else n for k, n in zip(axes, sizes, strict=True)
        ]
        return _transform(name[:-1], x, sizes, axes, norm) if axes else fresh(x)

    return _published(function, name, f"`{name[:-1]}` over {'two' if default else 'several'} axes.")


fft = _along_one("fft", "The discrete Fourier transform of `n` points along `axis`.")
ifft = _along_one("ifft", "The inverse of `fft`.")
rfft = _along_one("rfft", "The transform of real numbers, without its negative frequencies.")
irfft = _along_one("irfft", "The inverse of `rfft`.")
hfft = _along_one("hfft", "The real transform of a Hermitian signal, given its first half.")
ihfft = _along_one("ihfft", "The inverse of `hfft`.")
fftn, ifftn, rfftn, irfftn = (_along_several(f"{x}fftn", None) for x in ("", "i", "r", "ir"))
fft2, ifft2, rfft2, irfft2 = (_along_several(f"{x}fft2", (-2, -1)) for x in ("", "i", "r", "ir"))


def _frequencies(steps: Tensor, n: Any, d: Any, dtype: Any) -> Tensor:
    return cast(steps * (1.0 / (n * d)), FLOAT64 if dtype is None else as_dtype(dtype))


@library("fft.fftfreq")
def fftfreq(n: Any, d: Any = 1.0, *, dtype: Any = None, device: None = None) -> Tensor:
    """The frequencies of `fft`, for samples that are `d` apart."""
    steps = arange(number(extent(n)))
    return _frequencies(where(steps < (n + 1) // 2, steps, steps - n), n, d, dtype)


@library("fft.rfftfreq")
def rfftfreq(n: Any, d: Any = 1.0, *, dtype: Any = None, device: None = None) -> Tensor:
    """The frequencies of `rfft`, for samples that are `d` apart."""
    return _frequencies(arange(number(extent(n)) // 2 + 1), n, d, dtype)


def _shifted(a: ArrayLike, axes: Any, sign: int) -> Tensor:
    x = as_tensor(a)
    axes = [normalize_axis(k, x.ndim) for k in as_sequence(range(x.ndim) if axes is None else axes)]
    return roll(x, [sign * (x.shape[k] // 2) for k in axes], axes)


@library("fft.fftshift")
def fftshift(x: ArrayLike, axes: Any = None) -> Tensor:
    """Move the zero frequency to the middle."""
    return _shifted(x, axes, 1)


@library("fft.ifftshift")
def ifftshift(x: ArrayLike, axes: Any = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted(x, axes, -1)

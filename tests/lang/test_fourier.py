"""Fourier transforms, against NumPy."""

import numpy as np
import pytest

import tdsl
from tests.lang.harness import check, compiled, sample


@pytest.mark.parametrize("length", [6, 7, 45])
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_along_one_axis(name, length):
    def f(x):
        transform = getattr(np.fft, name)
        return transform(x), transform(x, length + 3, norm="ortho"), transform(x.T, 4, 0, "forward")

    for dtype in ["int16", "float32", *["complex128"] * (name not in ("rfft", "ihfft"))]:
        check(f, sample(3, length, dtype=dtype), rtol=2e-5 if dtype == "float32" else 1e-12)


@pytest.mark.parametrize("length", [5, 40])
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
def test_along_several_axes(name, length):
    def f(x):
        whole, planes = getattr(np.fft, f"{name}n"), getattr(np.fft, f"{name}2")
        return whole(x), planes(x, norm="ortho"), whole(x, (length - 1, 4), (2, 0))

    check(f, sample(3, 4, length, dtype="float64" if name == "rfft" else "complex128"), rtol=1e-12)


@pytest.mark.parametrize(
    ("length", "calls"), [(16, ()), (100, ("numpy.fft.rfft", "numpy.fft.irfft"))]
)
def test_a_filter_in_machine_code(length, calls):
    def f(x):
        spectrum = np.fft.rfft(x[:, ::-1]) * np.exp(-np.fft.rfftfreq(x.shape[1]))
        return np.fft.irfft(spectrum), np.fft.fftshift(spectrum), np.fft.fftfreq(x.shape[1], 0.1)

    compiled(f, sample(5, length), rtol=1e-12)
    assert tdsl.op(f).compile(sample(5, length)).library_calls == calls


def test_long_transforms_of_other_lengths_share_a_program():
    op = tdsl.op(lambda z: np.fft.fft(np.fft.ifft(z.T)))
    for length in (40, 57):
        z = sample(length, 50, dtype="complex64")
        np.testing.assert_allclose(op(z), z.T, atol=1e-5)
    assert op.cache_info().compiles == 1


def test_frequencies_and_bad_input():
    assert (tdsl.fft.fftfreq(7, 0.5) == np.fft.fftfreq(7, 0.5)).all()
    with pytest.raises(TypeError, match="real"):
        tdsl.fft.rfft(np.ones(4, complex))
    with pytest.raises(ValueError, match="one point"):
        tdsl.fft.fft(np.ones(4), 0)

"""`out=`, and arguments that the function updates."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tdsl


def matrix():
    return np.arange(16.0).reshape(4, 4)


mirror = tdsl.op(lambda x: x + x.T)
both = tdsl.op(lambda x: (x + 1, x.sum(0)))


@tdsl.op
def accumulate(total, x):
    total += x


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.empty((4, 4)),
        lambda: np.empty((4, 4)).T,
        lambda: np.empty((8, 8))[::-2, 1::2],
        lambda: np.empty((4, 4), ">f8"),
        lambda: np.empty((4, 4), "u1,f8")["f1"],
    ],
)
def test_out_of_any_layout(make):
    x, out = matrix(), make()
    assert mirror(x, out=out) is out
    assert_array_equal(out, x + x.T)


def test_out_that_overlaps_an_input():
    x = matrix()
    mirror(x, out=x)
    assert_array_equal(x, matrix() + matrix().T)
    line = np.arange(200.0)
    tdsl.op(lambda x: x + 1)(line[:-1], out=line[1:])
    assert_array_equal(line, np.arange(200.0))


def test_several_outs():
    outs = np.empty((4, 4)), np.empty(4)
    returned = both(matrix(), out=outs)
    assert returned[0] is outs[0] and returned[1] is outs[1]
    assert_array_equal(outs[1], matrix().sum(0))
    with pytest.raises(ValueError, match="shares memory"):
        both(matrix(), out=(outs[0], outs[0][0]))


def test_a_refused_out_is_untouched():
    good = np.zeros((4, 4))
    frozen = np.zeros(4)
    frozen.flags.writeable = False
    for out, error, words in [
        ((good, np.zeros(5)), tdsl.ShapeError, r"out\[1\] has shape \(5,\)"),
        ((good, np.zeros(4, "f4")), tdsl.DTypeError, "dtype float32"),
        ((good, frozen), tdsl.WriteError, "read-only"),
        ((good, "text"), tdsl.DTypeError, "takes arrays"),
        (good, tdsl.ShapeError, "2 results"),
    ]:
        with pytest.raises(error, match=words):
            both(matrix(), out=out)
    assert not good.any()


def test_a_failed_check_writes_nothing():
    @tdsl.op
    def gather(x, positions):
        picked = x[positions]
        x += 1
        return picked

    x, out = np.arange(4.0), np.zeros(2)
    with pytest.raises(IndexError):
        gather(x, np.array([1, 4]), out=out)
    assert_array_equal(x, np.arange(4.0))
    assert not out.any()
    assert_array_equal(gather(x, np.array([1, -1]), out=out), [1, 3])


@pytest.mark.parametrize("dtype", ["f8", ">f8"])
def test_updates_reach_the_callers_array(dtype):
    total = matrix().astype(dtype)
    assert accumulate(total[:, ::2], np.ones(2)) is None
    assert_array_equal(total, matrix() + np.array([1, 0, 1, 0]))


def test_updates_of_views_that_interleave():
    x = np.arange(8.0)
    accumulate(x[::2], x[1::2])
    assert_array_equal(x, [1, 1, 5, 3, 9, 5, 13, 7])


def test_refused_updates():
    x, swapped = matrix(), matrix().astype(">f8")
    for arguments, words in [
        ((x, x.T), "total, which shares memory with x"),
        ((swapped, swapped), "shares memory"),
        ((np.broadcast_to(x, (4, 4)), matrix()), "read-only"),
        ((np.lib.stride_tricks.as_strided(x, (4, 4), (8, 8)), matrix()), "elements that share"),
        (([1.0, 2.0], np.ones(2)), "is a list"),
    ]:
        with pytest.raises(tdsl.WriteError, match=words):
            accumulate(*arguments)
    assert_array_equal(x, matrix())


def test_a_numpy_scalar_is_never_changed():
    zero_d, scalar = np.array(1.0), np.float64(1)
    accumulate(zero_d, 2.0)
    accumulate(scalar, 2.0)
    assert (zero_d, scalar) == (3, 1)


def test_a_function_may_have_its_own_out():
    @tdsl.op
    def fill(x, out):
        out[1:] = x

    out = np.zeros(3)
    fill(np.ones(2), out=out)
    assert_array_equal(out, [0, 1, 1])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tensors_are_written_where_numpy_imports_them_as_read_only(monkeypatch, dtype):
    torch, from_dlpack = pytest.importorskip("torch"), np.from_dlpack

    def as_before_2_2_5(exporter):
        array = from_dlpack(exporter)
        array.flags.writeable = False
        return array

    monkeypatch.setattr(np, "from_dlpack", as_before_2_2_5)
    x = torch.ones(2, 4, dtype=getattr(torch, dtype))
    mirror(x[:, 1::2], out=x[:, ::2])
    assert x.tolist() == [[2, 1, 2, 1]] * 2


def test_a_lazily_negated_tensor_is_read_but_not_written():
    torch = pytest.importorskip("torch")
    x = torch.full((2, 2), 1j).conj().imag
    assert (mirror(x) == -2).all()
    with pytest.raises(tdsl.WriteError, match="read-only"):
        mirror(torch.ones(2, 2), out=x)

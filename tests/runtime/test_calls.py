"""The ways to pass arguments, and what comes back."""

import collections
import dataclasses
import functools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import tdsl

X = np.arange(12, dtype=np.float32).reshape(3, 4)


@tdsl.op
def affine(x):
    """Twice x, and one."""
    return 2 * x + 1


def test_every_spelling_of_a_call_shares_one_variant():
    @tdsl.op
    def f(x, /, scale=2.0, *, shift=1):
        return x * scale + shift

    assert_array_equal(f(X), X * 2 + 1)
    assert_array_equal(f(X, 3.0), X * 3 + 1)
    assert_array_equal(f(X[:2], shift=-5, scale=0.5), X[:2] * 0.5 - 5)
    assert f.cache_info()[:3] == (1, 2, 0)
    with pytest.raises(TypeError, match=r"f.*unexpected keyword argument 'scael'"):
        f(X, scael=2)


def test_variable_arguments():
    f = tdsl.op(lambda first, *rest, k=1, **named: first * k + sum(rest) + named.get("b", 0))
    assert_array_equal(f(X), X)
    assert_array_equal(f(X, X, X, k=2), 4 * X)
    assert_array_equal(f(X, X, b=X[0]), 2 * X + X[0])
    assert_array_equal(f(X, X, c=X[0]), 2 * X)


def test_callables_that_are_not_functions():
    assert_array_equal(tdsl.op(np.add)(X, X), X + X)
    assert_array_equal(tdsl.op(functools.partial(np.sum, axis=0))(X), X.sum(0))
    assert affine.__name__ == "affine" and affine.__doc__ == "Twice x, and one."


def test_nested_arguments_and_results():
    Pair = collections.namedtuple("Pair", "w b")
    f = tdsl.op(lambda layers, x: {"y": [x * p.w + p.b for p in layers["all"]], "none": None})
    result = f({"all": [Pair(X, 1), Pair(2.0, X)]}, X)
    assert result["none"] is None
    assert_array_equal(result["y"], [X * X + 1, X * 3])


def test_scalars_in_and_out():
    f = tdsl.op(lambda x, s: ((x * s).sum(), x.max() > s))
    for s in (np.float32(2), np.array(3, np.float32), np.float32(50)):
        total, is_more = f(X, s)
        assert (type(total), type(is_more)) == (np.float32, np.bool_)
        assert (total, is_more) == (X.sum() * s, X.max() > s)
    assert f.cache_info().compiles == 1
    assert type(f(X, np.float64(2))[0]) is np.float64


def test_equal_values_of_other_types_are_told_apart():
    f = tdsl.op(lambda x, n: x * n)
    x = np.array([True, False])
    for n in (1, True, 1.0, np.int8(1), 2**70 * 1.0):
        assert f(x, n).dtype == (x * n).dtype


def test_lists_and_exporters():
    class Exporter:
        def __dlpack__(self, **options):
            return X.__dlpack__(**options)

        def __dlpack_device__(self):
            return X.__dlpack_device__()

    assert_array_equal(affine([[1, 2], [3, 4.5]]), [[3, 5], [7, 10]])
    assert_array_equal(affine(Exporter()), 2 * X + 1)


def test_arrays_as_users_have_them(tmp_path):
    records = np.zeros((3, 4), [("flag", "u1"), ("value", "f4")])
    records["value"] = X
    mapped = np.memmap(tmp_path / "x", np.float32, "w+", shape=X.shape)
    mapped[:] = X
    for x in (records["value"], mapped, X.astype(">f4"), pickle.loads(pickle.dumps(X))):
        result = affine(x)
        assert type(result) is np.ndarray and result.dtype == np.float32
        assert_array_equal(result, 2 * X + 1)


@given(
    st.tuples(
        *[st.sampled_from([slice(None), slice(None, None, -1), slice(1, 4), slice(0, 1)])] * 2
    ),
    st.sampled_from([lambda x: x, np.transpose, lambda x: np.broadcast_to(x[:1], x.shape)]),
    st.integers(0, 6),
    st.integers(1, 2),
)
def test_one_op_on_a_sequence_of_layouts(slices, view, rows, step):
    x = view(np.arange(rows * 10, dtype=np.int32).reshape(rows, 10)[:, ::step][slices])
    assert_array_equal(affine(x), 2 * x + 1, strict=True)


@pytest.mark.parametrize(
    ("value", "error", "words"),
    [
        (np.ma.masked_array(X), tdsl.DTypeError, "x is a masked array"),
        (X.astype("m8"), tdsl.DTypeError, "x has dtype timedelta64"),
        (X.astype(object), tdsl.DTypeError, "object"),
        ([[1, 2], [3]], tdsl.ShapeError, "not a regular array"),
        ({1, 2}, tdsl.TraceError, "x is a set"),
        (tdsl.TensorSpec((3,), "float32"), tdsl.TraceError, "affine.compile"),
    ],
)
def test_refused_arguments(value, error, words):
    with pytest.raises(error, match=words):
        affine(value)


def test_other_spellings_of_a_dtype():
    for dtype in (
        "q",
        "l",
        "Q",
        "i",
        np.dtype("f4").newbyteorder("<"),
        np.dtype("f4").newbyteorder(">"),
    ):
        x, out = X.astype(dtype), np.empty(X.shape, dtype)
        assert_array_equal(affine(x), 2 * X + 1)
        assert_array_equal(affine(x, out=out), 2 * X + 1)
    assert affine(np.longlong(3)) == 7


def test_results_alias_nothing():
    first, second, third = tdsl.op(lambda x: (x, x, x.T))(X)
    assert_array_equal(third, X.T)
    for a, b in ((first, X), (first, second), (third, X), (third, first)):
        assert not np.shares_memory(a, b)


def test_methods():
    @dataclasses.dataclass
    class Layer:
        scale: float

        @tdsl.op
        def forward(self, x):
            return x * self.scale

    one, other = Layer(2.0), Layer(3.0)
    assert_array_equal(one.forward(X), X * 2)
    assert_array_equal(other.forward(X), X * 3)
    one.scale = 5.0
    assert_array_equal(one.forward.compile(X)(X), X * 5)
    assert one.forward.output_specs(X) == (tdsl.TensorSpec((3, 4), "float32"),)


def test_an_inlined_op_keeps_its_promotion():
    inner = tdsl.op(promotion="torch")(lambda x: x * 0.5)
    x = np.arange(4, dtype=np.int32)
    ours, theirs = tdsl.op(lambda x: (x * 0.5, inner(x)))(x)
    assert (ours.dtype, theirs.dtype) == (np.float64, np.float32)
    assert inner.cache_info().compiles == 0


def test_wrong_options():
    with pytest.raises(ValueError, match="wormhole_n150"):
        tdsl.op(device="wormhole")
    with pytest.raises(ValueError, match="numpy, torch"):
        tdsl.op(promotion="jax")
    with pytest.raises(TypeError, match="takes a function"):
        tdsl.op("cpu")


def _plain(x):
    return x - 1


def test_pickling():
    assert pickle.loads(pickle.dumps(affine)) is affine
    landed = pickle.loads(pickle.dumps(tdsl.op(_plain, promotion="torch")))
    assert_array_equal(landed(X), X - 1)


def test_an_array_at_an_odd_address():
    x = np.zeros(8 * 1000 + 1, np.uint8)[1:].view(np.float64)
    x[:] = np.arange(1000)
    assert not x.flags.aligned
    assert_array_equal(affine(x), 2 * x + 1)
    assert_array_equal(affine(x[::-3]), 2 * x[::-3] + 1)

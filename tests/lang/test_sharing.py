"""A function gives its argument back, a view of it or a copy, just where NumPy's does."""

import numpy as np
import pytest

import tdsl

FUNCTIONS = {
    "asarray in C order": lambda x: np.asarray(x, order="C"),
    "asarray in F order": lambda x: np.asarray(x, None, "F"),
    "asarray in any order": lambda x: np.asarray(x, order="A"),
    "asarray_chkfinite": lambda x: np.asarray_chkfinite(x, order="C"),
    "array": lambda x: np.array(x, order="F"),
    "array if needed": lambda x: np.array(x, copy=None, order="C"),
    "ascontiguousarray": lambda x: np.ascontiguousarray(x),
    "asfortranarray": lambda x: np.asfortranarray(x),
    "astype": lambda x: x.astype(x.dtype, order="C", copy=False),
    "the method conj": lambda x: x.conj(),
    "the method conj with out": lambda x: x.conj(np.empty_like(x)),
    "the function conj": lambda x: np.conj(x),
    "squeeze": lambda x: x.squeeze(),
    "broadcast_arrays": lambda x: np.broadcast_arrays(x, 0)[0],
    "ix_": lambda x: np.ix_(x[0], x[1])[1],
}
LAYOUTS = {
    "C": lambda: np.arange(12).reshape(3, 4),
    "F": lambda: np.arange(12).reshape(4, 3).T,
    "strided": lambda: np.arange(24).reshape(3, 8)[:, ::2],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_write_to_the_result_reaches_the_argument_as_in_numpy(name):
    def write(x):
        y = FUNCTIONS[name](x)
        is_itself = y is x
        y += 100
        return y, is_itself

    op = tdsl.op(write)
    for make in LAYOUTS.values():
        (ours, theirs) = make(), make()
        (y, is_itself), (expected, should_be) = op(ours), write(theirs)
        assert np.array_equal(y, expected) and np.array_equal(ours, theirs)
        assert is_itself == should_be


def test_copy_false_refuses_another_order():
    op = tdsl.op(lambda x: np.asarray(x, order="C", copy=False) + 1)
    assert np.array_equal(op(LAYOUTS["C"]()), LAYOUTS["C"]() + 1)
    with pytest.raises(ValueError, match="a copy is needed"):
        op(LAYOUTS["F"]())


def test_out_takes_several_results():
    def parts(x, whole):
        fraction, _ = np.modf(x, out=(None, whole))
        return fraction

    x, whole = np.array([1.5, -2.25]), np.zeros(2)
    assert tdsl.op(parts)(x, whole).tolist() == [0.5, -0.25]
    assert whole.tolist() == [1, -2]

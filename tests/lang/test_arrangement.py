"""Creation, joining, padding and movement, bit for bit against NumPy."""

import re

import numpy as np
import pytest

import tdsl
from tests.fuzz.programs import array
from tests.fuzz.runner import compare

ARRAYS = {
    "v": array("float32", (7,), values="finite"),
    "m": array("float32", (5, 19), "strided", "wild"),
    "t": array("int16", (2, 5, 19), "reversed", "wild"),
    "b": array("bool", (4, 19)),
    "e": array("float32", (0, 19)),
}

# `xp` is NumPy for the oracle and tdsl in the op; `np` reaches tdsl by dispatch.
CASES = """
xp.zeros((2, v.shape[0])), xp.ones(3, 'int8'), xp.full((2, 7), v), xp.full((), 2.7, int)
np.zeros_like(t), np.ones_like(m, dtype=bool), np.full_like(t, 2.5, shape=(3,))
xp.empty((2, 3), 'uint8').shape, np.empty_like(t).shape
xp.arange(v.shape[0]), xp.arange(m.shape[1], 2, -3), xp.arange(5, 2), xp.arange(2, 3)
xp.arange(0.1, 7, 0.3), xp.arange(-1, 9, 0.7, dtype='float32'), xp.arange(0, 5, 0.5, dtype=int)
xp.arange(v.shape[0], dtype='float16'), xp.arange(250, 260, dtype='uint8'), xp.arange(3.0)
xp.linspace(0.1, 1, m.shape[1]), xp.linspace(3, -2, 7, False, True), xp.linspace(0, 1, 1)
xp.linspace(-5, 9, 8, dtype='int32'), np.linspace(v, 2, 4, axis=-1), xp.linspace(0, 1, 0)
xp.eye(v.shape[0]), xp.eye(3, 5, k=-1, dtype='int8'), xp.identity(2), xp.tri(4, 3, 1)
np.meshgrid(v, m[0], t[0, 0, :2]), np.meshgrid(v, m[0], indexing='ij', sparse=True)
np.concatenate([m, b, e, t[0]]), np.concatenate([m, m[:, :3]], axis=-1)
np.concatenate([v, t], axis=None), np.concatenate([m] * 6, axis=1), np.concatenate([m] * 6)
np.concatenate(t, dtype='float64'), np.concatenate([e, e], axis=1), xp.concat([v])
np.stack([m, m + 1], axis=-1), np.stack([v + k for k in range(7)]), np.stack([v[0], 2])
np.hstack([v, 1.5]), np.hstack([m, m]), np.vstack([m, m[0]]), np.dstack([m, m])
np.column_stack([m, m[:, 0]]), np.append(m, v), np.append(m, m, axis=1)
np.split(m, [2, 5, 50], axis=1), np.split(t, 2), np.array_split(v, 3), np.array_split(v, 9)
np.hsplit(m, [3]), np.vsplit(b, 2), np.unstack(t)
np.pad(m, 2), np.pad(t, ((0, 0), (1, 2), (3, 0)), constant_values=-7), np.pad(e, 1)
np.pad(m, (1, 2), constant_values=((1, 2), (3, 4))), np.pad(v, 2, constant_values=v[0])
np.pad(m, (2, 3), 'edge'), np.pad(m, (2, 3), 'reflect'), np.pad(m, [[4], [1]], 'symmetric')
np.pad(m, (2, 3), 'wrap'), np.pad(m[:1], 2, 'reflect'), np.pad(m, 0, 'wrap')
np.pad(v, (20, 17), 'reflect'), np.pad(v, (7, 23), 'symmetric'), np.pad(v, (9, 30), 'wrap')
np.pad(t, 1, 'maximum'), np.pad(v, 2, 'minimum'), np.pad(t[0], (1, 2), 'mean')
np.flip(t), np.flip(t, (0, -1)), np.flipud(m), np.fliplr(m), [np.rot90(t, k) for k in range(4)]
np.roll(m, 3), np.roll(m, -2, 1), np.roll(t, (1, 45), (1, 2)), np.roll(v, v.shape[0] // 2)
np.roll(m, (1, 2), 0), np.roll(e, 1, 0), np.roll(v, 0), np.roll(v, 7), np.roll(v, -7)
np.tile(v, 2), np.tile(v, (2, 9)), np.tile(m, (0, 1)), np.tile(t, 1), np.tile(v[0], 3)
np.repeat(m, 2), m.repeat(3, axis=0), np.repeat(m, [1, 0, 2, 1, 3], axis=0), np.repeat(v, 0)
np.diff(m), np.diff(t, 2, axis=1), np.diff(b), np.diff(v, prepend=0, append=v[:2]), np.diff(v, 9)
np.tril(m), np.triu(t, 2), np.tril(v, -1), np.triu(b, -9)
np.diagonal(m), t.diagonal(-1, 1, 2), np.diagonal(t, 3, 2, 0), np.diagonal(m, 40)
np.linalg.diagonal(t, offset=1), np.linalg.trace(t)
np.diag(v), np.diag(v, -2), np.diag(m, 1), np.trace(t, 1, 1, 2), t.trace(dtype='int8')
np.lib.stride_tricks.sliding_window_view(m, (2, 3))
np.lib.stride_tricks.sliding_window_view(t, (3, 2), axis=(-1, -1))
"""


def flatten(value):
    return (
        [x for item in value for x in flatten(item)] if isinstance(value, tuple | list) else [value]
    )


def function_of(code, xp=tdsl):
    names = sorted(ARRAYS.keys() & re.findall(r"\w+", code))
    function = eval(f"lambda {', '.join(names)}: ({code})", {"np": np, "xp": xp})
    return function, [ARRAYS[name] for name in names]


@pytest.mark.parametrize("code", CASES.strip().splitlines())
def test_agrees_with_numpy(code):
    function, arrays = function_of(code)
    with np.errstate(all="ignore"):
        expected = flatten(function_of(code, np)[0](*arrays))
    for actual, wanted in zip(flatten(tdsl.op(function)(*arrays)), expected, strict=True):
        compare(actual, wanted, None)


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("xp.zeros((2, -1))", tdsl.ShapeError, "negative"),
        ("xp.arange(0, 3, 0)", ValueError, "step"),
        ("np.concatenate([m, v])", tdsl.ShapeError, r"\(5, 19\) and \(7,\)"),
        ("np.concatenate([m, b], axis=1)", tdsl.ShapeError, "only along axis 1"),
        ("np.concatenate([m], dtype=int)", tdsl.DTypeError, "astype"),
        ("np.stack([m, b])", tdsl.ShapeError, "must be equal"),
        ("np.split(v, 2)", tdsl.ShapeError, "array_split"),
        ("np.pad(v, -1)", tdsl.ShapeError, "negative"),
        ("np.pad(e, 1, 'edge')", tdsl.ShapeError, "empty"),
        ("np.pad(v, 1, 'median')", tdsl.TraceError, "median"),
        ("np.pad(v, 1, 'mean', stat_length=2)", tdsl.TraceError, "stat_length"),
        ("np.lib.stride_tricks.sliding_window_view(v, 8)", tdsl.ShapeError, "does not fit"),
    ],
)
def test_refusals(code, error, message):
    function, arrays = function_of(code)
    with pytest.raises(error, match=message):
        tdsl.op(function)(*arrays)


def test_views_write_through_and_copies_do_not():
    def function(x):
        np.flip(x, 1)[0, :2] = -1
        np.split(x, 2)[1][...] += 10
        for copy in (np.roll(x, 0), np.tile(x, 1), np.pad(x, 0), np.concatenate([x])):
            copy[...] = 99
        return x + 0

    ours, theirs = array("int32", (4, 3)), array("int32", (4, 3))
    compare(tdsl.op(function)(ours), function(theirs), None)
    compare(ours, theirs, None)


def test_other_sizes_and_shifts_reuse_the_program():
    def function(x, shift):
        return np.concatenate([np.roll(np.pad(x, 2, "reflect"), shift), x])

    op = tdsl.op(function)
    for length, shift in [(100, 3), (131, -500), (190, 0)]:
        x = array("float32", (length,), values="finite")
        compare(op(x, shift), function(x, shift), None)
    assert op.cache_info().compiles == 1


def test_outside_an_op():
    compare(tdsl.pad(ARRAYS["v"], [(1, 2)]), np.pad(ARRAYS["v"], [(1, 2)]), None)
    compare(tdsl.concat([ARRAYS["m"], ARRAYS["b"]]), np.concat([ARRAYS["m"], ARRAYS["b"]]), None)
    compare(tdsl.arange(2, np.int64(9)), np.arange(2, 9), None)

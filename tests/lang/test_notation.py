"""`tdsl.compute` and `tdsl.reduce_axis`."""

import numpy as np
import pytest

import tdsl
from tdsl.ir.graph.nodes import Reindex
from tests.fuzz.programs import array
from tests.fuzz.runner import compare
from tests.ir.stages import graphs_of

A, B = array("float32", (5, 19)), array("float32", (19, 7), seed=1)
V = A[0]


def min_plus(a, b):
    k = tdsl.reduce_axis(a.shape[1])
    shape = a.shape[0], b.shape[1]
    return tdsl.compute(shape, lambda i, j: tdsl.min(a[i, k] + b[k, j], axis=k))


@pytest.mark.parametrize("shape", [(5, 19, 7), (1, 3, 1), (2, 1, 3), (0, 4, 3)])
def test_min_plus(shape):
    a, b = array("float32", shape[:2]), array("float32", shape[1:], seed=1)
    compare(tdsl.op(min_plus)(a, b), (a[:, :, None] + b).min(axis=1), None)


def test_reads_are_plain_index_maps():
    graph = graphs_of(min_plus, A, B)[0]["simplified"]
    assert all(len(node.inputs) == 1 for node in graph.nodes if isinstance(node, Reindex))
    assert not graph.checks
    assert len(tdsl.op(min_plus).compile(A, B).kernels) == 1


POSITIONS = np.arange(19)


@pytest.mark.parametrize(
    ("length", "formula", "expected"),
    [
        (18, lambda x, i: x[i + 1] - x[i], np.diff(V)),
        (19, lambda x, i: x[x.shape[0] - 1 - i] + x[-1], V[::-1] + V[-1]),
        (10, lambda x, i: x[2 * i], V[::2]),
        (38, lambda x, i: x[i // 2], V.repeat(2)),
        (19, lambda x, i: x[(i + 3) % x.shape[0]], np.roll(V, -3)),
        (19, lambda x, i: x[np.clip(i - 1, 0, 18)], V[np.clip(POSITIONS - 1, 0, 18)]),
        (19, lambda x, i: x[i ^ (i < 18)], V[POSITIONS ^ (POSITIONS < 18)]),
        (19, lambda x, i: x[x[i].astype(int)], V[V.astype(int)]),
        (
            19,
            lambda x, i: tdsl.where(i % 2 == 0, x[i], x.max()),
            np.where(POSITIONS % 2, V.max(), V),
        ),
        (3, lambda x, i: i * i, np.arange(3) ** 2),
        (3, lambda x, i: 2.5, np.full(3, 2.5)),
    ],
)
def test_formulas(length, formula, expected):
    compare(tdsl.op(lambda x: tdsl.compute(length, lambda i: formula(x, i)))(V), expected, None)


def test_reductions_nest_and_take_several_axes():
    def function(a):
        rows, columns, taps = map(tdsl.reduce_axis, (*a.shape, 3))

        def element(i):
            window = tdsl.sum(a[rows, i + taps], axis=taps)
            return window.max(rows), tdsl.argmax(window, axis=rows), tdsl.sum(a[0, i], axis=taps)

        total = tdsl.compute((), lambda: np.sum(a[rows, columns], axis=(columns, rows)))
        return (*tdsl.compute(a.shape[1] - 2, element), total)

    windows = A[:, :-2] + A[:, 1:-1] + A[:, 2:]
    expected = windows.max(0), windows.argmax(0), 3 * V[:-2], A.sum()
    for actual, wanted in zip(tdsl.op(function)(A), expected, strict=True):
        compare(actual, wanted, None)


def test_a_range_is_checked_on_every_call():
    op = tdsl.op(lambda x, y, start: tdsl.compute(y.shape, lambda i: x[i + start] + y[i]))
    compare(op(V, V[:9], 10), V[10:] + V[:9], None)
    for y, start in [(V[:9], 11), (V[:10], 10), (V[:9], -1), (V[:9], 2**63 - 1)]:
        with pytest.raises(IndexError):
            op(V, y, start)


def test_indices_from_data_are_checked():
    op = tdsl.op(lambda a, rows: tdsl.compute((2, 19), lambda i, j: a[rows[i], j]))
    compare(op(A, np.array([4, 0])), A[[4, 0]], None)
    with pytest.raises(IndexError):
        op(A, np.array([5, 0]))


@pytest.mark.parametrize(
    ("formula", "error", "message"),
    [
        (lambda a, k, i: a[i + 1, 0], IndexError, "from 1 to 5 on an axis of 5"),
        (lambda a, k, i: a[i - 1, 0], IndexError, "from -1 to 3"),
        (lambda a, k, i: a[i, k], tdsl.TraceError, "still depends on a reduce_axis"),
        (lambda a, k, i: a[i].sum(), tdsl.ShapeError, "an index for each axis"),
        (lambda a, k, i: a[i, 0] + a, tdsl.ShapeError, "single elements"),
        (lambda a, k, i: a[i, k].sum(), tdsl.TraceError, "reduce_axis as axis="),
        (lambda a, k, i: a[i, k].sum(axis=k + 1), tdsl.TraceError, "reduce_axis itself"),
        (lambda a, k, i: a[i / 2, 0], tdsl.DTypeError, "integer"),
        (lambda a, k, i: a[i, 0] if i > 0 else 0, tdsl.TraceError, "where"),
    ],
)
def test_refusals(formula, error, message):
    def function(a):
        k = tdsl.reduce_axis(a.shape[1])
        return tdsl.compute(a.shape[:1], lambda i: formula(a, k, i))

    with pytest.raises(error, match=f"(?s){message}.*test_notation.py"):
        tdsl.op(function)(A)


@pytest.mark.parametrize("dtype", [np.float32, np.dtype("float32"), "float32"])
def test_a_dtype_is_not_an_operand(dtype):
    def formulas(x):
        k = tdsl.reduce_axis(3)
        return tdsl.compute(
            x.shape,
            lambda i: (
                x[i] * i.astype(dtype),
                np.add(i, 1, dtype=dtype),
                tdsl.asarray(i, dtype) + tdsl.ones_like(x[i], dtype),
                tdsl.sum(i * k, axis=k, dtype=dtype),
                x[(i / 2).astype(np.int32)].astype(dtype),
            ),
        )

    results = tdsl.op(formulas)(np.int8([4, 5, 6]))
    assert {each.dtype for each in results} == {np.dtype("float32")}
    expected = [[0, 5, 12], [1, 2, 3], [1, 2, 3], [0, 3, 6], [4, 4, 5]]
    assert [each.tolist() for each in results] == expected

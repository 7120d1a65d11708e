"""Products and norms against NumPy. The values are small integers, so products are exact."""

import numpy as np
import pytest

import tdsl
from tdsl.ir.graph.nodes import Reduce
from tests.fuzz.programs import array
from tests.fuzz.runner import compare
from tests.ir.stages import graphs_of


def operands(shapes, dtype="float32"):
    return [array(dtype, shape, seed=seed) for seed, shape in enumerate(shapes)]


def assert_agrees(function, arrays):
    actual, expected = tdsl.op(function)(*arrays), np.asarray(function(*arrays))
    compare(actual, expected, 4 * np.spacing(expected) if expected.dtype.kind == "f" else None)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk", [(5, 7), (7, 19)]),
        ("bhqd, bhkd -> bhqk", [(2, 3, 5, 7), (2, 3, 17, 7)]),
        ("ii", [(4, 4)]),
        ("iji->ij", [(4, 3, 4)]),
        ("ba", [(2, 3)]),
        ("i,j", [(3,), (4,)]),
        ("ij,k->i", [(3, 4), (5,)]),
        ("ij,ij->", [(3, 4), (1, 4)]),
        ("...ij,...jk->...ki", [(2, 1, 3, 4), (5, 4, 6)]),
        ("i...,i", [(3, 2, 5), (3,)]),
        (",i->i", [(), (3,)]),
        ("ij,jk,kl,l->i", [(3, 4), (4, 5), (5, 6), (6,)]),
        ("i,ij,j", [(3,), (3, 4), (4,)]),
        ("ij,jk", [(3, 0), (0, 4)]),
    ],
)
def test_einsum(subscripts, shapes):
    assert_agrees(lambda *arrays: np.einsum(subscripts, *arrays), operands(shapes))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float64"])
def test_products_keep_their_dtype(dtype):
    arrays = operands([(5, 40), (40, 3)], dtype)
    assert_agrees(lambda a, b: np.einsum(a, [0, 1], b, [1, 2], [2, 0]), arrays)


@pytest.mark.parametrize("shapes", [[(90, 80), (80, 70), (70, 2)], [(2, 80), (80, 70), (70, 90)]])
def test_einsum_takes_the_cheap_order(shapes):
    graphs, sizes = graphs_of(lambda *x: np.einsum("ij,jk,kl->il", *x), *operands(shapes))
    sums = [node for node in graphs["simplified"].nodes if isinstance(node, Reduce)]
    assert [2 in map(sizes.hint, node.shape) for node in sums] == [True, True]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (np.dot, [(7,), (7,)]),
        (np.dot, [(2, 3, 7), (4, 7, 5)]),
        (np.dot, [(), (3,)]),
        (lambda a, b: a.dot(b), [(3, 7), (7,)]),
        (np.inner, [(2, 7), (3, 7)]),
        (np.vdot, [(2, 6), (3, 4)]),
        (np.outer, [(2, 3), (5,)]),
        (np.vecdot, [(2, 1, 7), (3, 7)]),
        (lambda a, b: np.linalg.vecdot(a, b, axis=0), [(7, 3), (7,)]),
        (np.tensordot, [(2, 3, 4), (3, 4, 5)]),
        (lambda a, b: np.tensordot(a, b, ([2, 0], [0, 1])), [(2, 3, 4), (4, 2, 5)]),
        (lambda *x: np.linalg.multi_dot(x), [(3,), (3, 4), (4, 5), (5, 2)]),
        (np.kron, [(2, 3), (4,)]),
        (np.cross, [(5, 3), (3,)]),
        (np.convolve, [(4,), (19,)]),
        (lambda a, b: np.convolve(a, b, "same"), [(19,), (4,)]),
        (lambda a, b: np.correlate(a, b, "same"), [(4,), (19,)]),
        (np.correlate, [(19,), (4,)]),
    ],
)
def test_products(function, shapes):
    assert_agrees(lambda *arrays: function(*arrays), operands(shapes))


@pytest.mark.parametrize(
    ("order", "axis"),
    [
        (None, None),
        *[(order, -1) for order in (None, 0, 1, 3, np.inf, -np.inf)],
        *[(order, (2, 0)) for order in ("fro", 1, -1, np.inf, -np.inf)],
    ],
)
def test_norm(order, axis):
    arrays = operands([(3, 4, 19)], "int8" if order is None else "float32")
    assert_agrees(lambda x: np.linalg.norm(x, order, axis, keepdims=order == 1), arrays)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: np.dot(x, x), tdsl.ShapeError, "not aligned"),
        (lambda x: np.vecdot(x, x[:, :1]), tdsl.ShapeError, "not aligned"),
        (lambda x: np.einsum("ij,jk", x, x), tdsl.ShapeError, "'j' is both 3 and 2"),
        (lambda x: np.einsum("ii", x[:1]), tdsl.ShapeError, "'i' is both 1 and 3"),
        (lambda x: np.einsum("i", x), tdsl.ShapeError, "dimension 2"),
        (lambda x: np.einsum("ij->k", x), ValueError, "output label"),
        (lambda x: np.einsum("...j->j", x), ValueError, "unnamed axes"),
        (lambda x: np.einsum("ij,jk", x), ValueError, "1 operands"),
    ],
)
def test_refusals(function, error, message):
    with pytest.raises(error, match=message):
        tdsl.op(function)(np.ones((2, 3)))

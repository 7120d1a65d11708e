"""Each kind of operation: its derivatives against differences, and `vmap` against a loop."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tdsl
from tdsl.ir.expr.scalar_ops import SCALAR_OPS
from tdsl.passes.transforms.partials import PARTIALS
from tests.transforms.harness import (
    check_batching,
    check_derivatives,
    compiled,
    interpreted,
    normal,
)

REPEATS = np.array([2, 0, 2, 3, 0])


def updated(x, y):
    x = x.copy()
    x[1:3, ::2] = y[:2, :3] ** 2
    x[0] += x[-1]
    x[:, 1] *= x[:, 2]
    x.T[4, 1:] = y[0, 0]
    x[x > 1] = 0.5
    return x * x


def written_twice(x, y):
    x = x * 2
    x[REPEATS] = y
    return x * x


def at(ufunc):
    def f(x, y):
        x = x.copy()
        ufunc.at(x, REPEATS, y)
        return x

    return f


def formula(x, w):
    k = tdsl.reduce_axis(3)
    return tdsl.compute((x.shape[0] - 2,), lambda i: tdsl.sum(x[i + k] * w[k], axis=k))


M, V = (4, 5), (5,)
CASES = {
    "broadcast": (lambda a, b, c: a * b / (3 + c * c) - c, (3, 1, 5), (4, 1), ()),
    "transpose": (lambda x: x.transpose(2, 0, 1) ** 2, (2, 3, 4)),
    "split axis": (lambda x: x.reshape(2, -1, 3) ** 2, (6, 4)),
    "merge axes": (lambda x: x.reshape(-1) ** 2, (2, 3, 4)),
    "heads": (lambda x: x.reshape(x.shape[0], 2, -1).swapaxes(0, 1).reshape(2, -1) ** 2, (3, 8)),
    "slices": (lambda x: x[1:, ::2] * x[:-1, ::-2] + x[2, 1:4] + x[-1, -1], M),
    "backward step": (lambda x: x[7:1:-3] ** 2, (9,)),
    "one element": (lambda x: x[3, 4] * x[5], (9, 9)),
    "diagonal": (lambda x: np.diagonal(x, 1) ** 2 + np.trace(x), M),
    "diag": (lambda x: np.diag(x, 1) ** 2, V),
    "triangle": (lambda x: np.tril(x) * np.triu(x, -1), M),
    "concatenate": (lambda a, b: np.concatenate([a, b * b, a], axis=1), M, (4, 2)),
    "stack": (lambda a, b: np.stack([a * b, b], axis=-1), V, V),
    "roll": (lambda x: np.roll(x, (1, -2), (0, 1)) * x + np.roll(x, 3), M),
    "tile": (lambda x: np.tile(x, (2, 3)) ** 2, M),
    "repeat": (lambda x: np.repeat(x, 3, axis=1) ** 2, M),
    "pad": (lambda x: np.pad(x, ((1, 2), (0, 1)), constant_values=3.0) ** 2, M),
    **{f"pad {m}": (lambda x, m=m: np.pad(x, 2, m) ** 2, M) for m in ("edge", "reflect", "wrap")},
    "windows": (lambda x: sliding_window_view(x, (2, 3))[::2] ** 2, (6, 5)),
    "gather": (lambda x: x[REPEATS] ** 2 + x[REPEATS, REPEATS], M),
    "gather by data": (lambda x: np.take_along_axis(x, x.argmax(1)[:, None], 1) * x, M),
    "updates": (updated, M, M),
    "written twice": (written_twice, (4,), V),
    **{f"{u.__name__}.at": (at(u), (4,), V) for u in (np.add, np.multiply, np.maximum, np.minimum)},
    "bincount": (lambda w: np.bincount(REPEATS, w * w, 4), V),
    "sums": (lambda x: x.sum((0, 2)) * x.mean() + x.sum(1, keepdims=True)[0, 0, :3], (2, 3, 4)),
    "extremes": (lambda x: x.max(0) * x.min() + np.ptp(x, 0), M),
    "prod": (lambda x: x.prod(0) + x.prod(), M),
    "variance": (lambda x: x.var(0) + x.std(ddof=1), M),
    "norms": (lambda x: np.linalg.norm(x, axis=0) + np.linalg.norm(x, 1), M),
    "masked sum": (lambda x: np.sum(x * x, 0, where=x > 0) + np.nanmean(x), M),
    "cumsum": (lambda x: np.cumsum(x * x, 0) + np.cumsum(x, 1), M),
    "cumprod": (lambda x: np.cumprod(x, 1), M),
    "running maximum": (lambda x: np.maximum.accumulate(x, 1), M),
    "matmul": (lambda a, b: a @ b, (2, 1, 3, 4), (3, 4, 2)),
    "vectors": (lambda a, x: (a @ x) @ a + x @ x, M, V),
    "einsum": (lambda a, b: np.einsum("ijk,kjl->li", a, b), (2, 3, 4), (4, 3, 2)),
    "outer": (lambda a, b: np.outer(a, b) + np.cross(a, b) + np.kron(a, b)[:3], (3,), (3,)),
    "convolve": (lambda a, b: np.convolve(a, b, "same"), (9,), (3,)),
    "interp": (lambda x, y: np.interp(x, np.arange(5.0) - 2, y), (6,), V),
    "clip": (lambda x, y: np.clip(x, -0.5, y) + np.where(x > y, x * y, 1), M, V),
    "empty": (lambda x: x[:0].sum(0) + x[2:2].sum() + x[0], M),
    "conv": (lambda x, w, b: tdsl.conv2d(x, w, b, padding=1), (2, 2, 5, 4), (3, 2, 3, 3), (3,)),
    "strided conv": (
        lambda x, w: tdsl.conv2d(x, w, stride=(2, 3), dilation=(2, 1), groups=2),
        (1, 4, 8, 7),
        (4, 2, 3, 2),
    ),
    "depthwise conv": (lambda x, w: tdsl.conv1d(x, w, groups=3), (2, 3, 7), (3, 1, 3)),
    "pools": (lambda x: tdsl.max_pool2d(x, 2) + tdsl.avg_pool2d(x, 3, 2, 1), (2, 4, 6)),
    "softmax": (lambda x: tdsl.softmax(x) + tdsl.log_softmax(x, 0) + tdsl.logsumexp(x, 0), M),
    "layer norm": (lambda x, w: tdsl.layer_norm(x, weight=w, bias=w), M, V),
}
# Where machine code for the transposes differs most from that of the forward programs.
COMPILED = ("heads", "updates", "written twice", "cumsum", "pools", "strided conv")


@pytest.mark.parametrize("name", CASES)
def test_derivatives(name):
    f, *shapes = CASES[name]
    check_derivatives(f, *normal(*shapes), run=compiled if name in COMPILED else interpreted)


@pytest.mark.parametrize("name", CASES)
def test_batching(name):
    f, *shapes = CASES[name]
    for mapped in [[0], range(1, len(shapes))][: len(shapes)]:
        check_batching(f, *normal(*shapes), run=interpreted, mapped=mapped)


def test_index_notation():
    def oracle(x, w):
        return np.correlate(x, w)

    check_derivatives(formula, *normal((7,), (3,)), run=interpreted, oracle=oracle)


@pytest.mark.parametrize(
    "name", [name for name in PARTIALS if name not in ("cast", "fma", "where")]
)
def test_scalar_operations(name):
    from tdsl.lang.numpy.ufuncs import scalar_op

    arity, reference = SCALAR_OPS[name].arity, SCALAR_OPS[name].reference
    args = list(np.random.default_rng(3).uniform(0.1, 0.9, (arity, 6)) + (name == "acosh"))
    if name not in ("acosh", "sqrt", "power", "log", "log2", "log10"):
        args = [x * np.sign(s) for x, s in zip(args, normal(*[6] * arity), strict=True)]
    check_derivatives(lambda *x: scalar_op(name, *x), *args, run=interpreted, oracle=reference)


COMPLEX = {
    name: getattr(np, name)
    for name in (
        *("reciprocal", "sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin"),
        *("cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "asinh", "atanh"),
        *("abs", "angle", "conj", "sign", "square", "cumsum", "prod"),
    )
} | {
    "acosh": lambda z: np.acosh(z + 2),
    "divide": lambda z: z / z[0],
    "power": lambda z: z ** z[::-1] + z**-2,
    "products": lambda z: z[[0, 0, 1]] @ np.outer(z, z.conj()),
}


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_functions_on_the_real_axis_and_off_it(name):
    def f(x, y):
        return (COMPLEX[name](x + 1j * y) * (0.6 + 0.8j)).real

    check_derivatives(f, np.array([0.5, 0.3, 0.8]), np.array([0, 0.7, -0.4]), run=interpreted)


def test_every_floating_operation_has_a_rule():
    constant = {"floor", "ceil", "trunc", "rint", "sign", "floor_divide"}
    floating = {op.name for op in SCALAR_OPS.values() if "f" in op.kinds and not op.is_predicate}
    assert floating - constant <= PARTIALS.keys()

"""What the transformations take and give, how they nest, and what they refuse."""

import math
import pickle
import statistics
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tdsl
from tests.transforms.harness import check_derivatives, interpreted, normal


def gradient_at(f, *args):
    """Of the sum of `f`, by every argument."""
    arrays = [np.array(each, float) for each in args]
    return interpreted(tdsl.grad(lambda *x: f(*x).sum(), tuple(range(len(args)))), *arrays)


def test_nested_arguments_and_auxiliary_results():
    def loss(x, params, scale=2.0):
        y = x @ params["w"] + params["more"][0]
        return scale * np.sum(y * y), {"y": y}

    x, w, b = normal((4, 3), (3, 2), (2,))
    f = tdsl.value_and_grad(loss, argnums=(1, 2), has_aux=True)
    (value, aux), (found, by_scale) = f(x, {"w": w, "more": [b, None]})
    y = x @ w + b
    assert_allclose([value, by_scale], [2 * np.sum(y * y), np.sum(y * y)])
    assert_allclose(aux["y"], y)
    assert_allclose(found["w"], 4 * x.T @ y)
    assert_allclose(found["more"][0], 4 * y.sum(0))
    assert found["more"][1] is None


def test_the_result_is_an_op_for_all_sizes():
    f = tdsl.grad(tdsl.op(lambda x, w: np.tanh(x[1:] @ w).sum()))
    for rows in (20, 33):
        x, w = normal((rows, 9), (9, 11))
        assert_allclose(f(x, w)[1:], (1 - np.tanh(x[1:] @ w) ** 2) @ w.T, atol=1e-12)
    assert f.cache_info().compiles == 1
    assert "(grad tanh)" in f.compile(x, w).ir("traced")


@pytest.mark.parametrize("dtype", [np.float32, "bfloat16"])
def test_a_gradient_has_the_dtype_of_its_argument(dtype):
    dtype = getattr(tdsl, dtype) if isinstance(dtype, str) else dtype
    x = np.linspace(-1, 1, 9).astype(dtype)
    found = tdsl.grad(lambda x: np.sum(np.exp(x)[np.array([0, 0, 3])]) + x @ x)(x)
    wide = x.astype(float)
    assert found.dtype == dtype
    expected = 2 * wide + np.exp(wide) * np.bincount([0, 0, 3], minlength=9)
    assert_allclose(found.astype(float), expected, atol=0.03 if x.itemsize == 2 else 1e-6)


def test_a_differentiated_argument_is_not_changed():
    def f(x):
        x[0] = x[1] * x[2]
        return x.sum()

    x = np.array([1.0, 2, 3])
    assert_array_equal(tdsl.grad(f)(x), [0, 4, 3])
    assert_array_equal(x, [1, 2, 3])


@pytest.mark.parametrize("device", ["wormhole_n150"])
def test_on_a_modeled_device(device):
    x, w = (each.astype(np.float32) for each in normal((40, 32), (32, 48)))
    f = tdsl.grad(lambda w, x: tdsl.log_softmax(x @ w)[:, 0].sum(), device=device)
    p = np.exp(x @ w) / np.exp(x @ w).sum(1, keepdims=True)
    assert_allclose(f(w, x), x.T @ (np.eye(48)[0] - p), atol=1e-3)
    assert f.compile(w, x).estimate().seconds > 0


@pytest.mark.parametrize(
    ("f", "args", "expected"),
    [
        (np.abs, [[0, -0.0, -1]], [[1, 1, -1]]),
        (tdsl.relu, [[0, 1, -1]], [[0, 1, 0]]),
        (np.maximum, [[1, 2], [1, 1]], [[0.5, 1], [0.5, 0]]),
        (np.fmin, [[1, 2], [1, np.nan]], [[0, 1], [1, 0]]),
        (np.max, [[3, 1, 3, 3]], [[1 / 3, 0, 1 / 3, 1 / 3]]),
        (lambda x: np.clip(x, 0, 1), [[0, 0.5, 1, 2]], [[0.5, 1, 0.5, 0]]),
        (np.power, [[0, 0], [2, 0]], [[0, 0], [0, 0]]),
        (lambda x: np.floor(x) + x.astype(int) + (x > 1), [[1.5]], [[0]]),
        (np.prod, [[2, 0, 3]], [[0, 6, 0]]),
        (np.prod, [[2, 0, 0]], [[0, 0, 0]]),
        (np.cumprod, [[2, 0, 3, 0]], [[1, 8, 0, 0]]),
        (tdsl.sigmoid, [[-1000, 1000]], [[0, 0]]),
        (tdsl.logsumexp, [[1000, 1000, -np.inf]], [[0.5, 0.5, 0]]),
        (lambda x: tdsl.softmax(x)[0], [[1000, 1000, -np.inf]], [[0.25, -0.25, 0]]),
        (lambda x: np.where(x > 0, x * np.log(x), 0), [[0, -1, 1]], [[0, 0, 1]]),
        (lambda x: np.sqrt(x)[1:], [[0, 4]], [[0, 0.25]]),
        (lambda x, y: np.nansum(x * y), [[np.nan, 2], 3], [[0, 3], 2]),
        (lambda x: x * tdsl.stop_gradient(x), [[2, 3]], [[2, 3]]),
    ],
)
def test_kinks_ties_and_extremes(f, args, expected):
    for found, wanted in zip(gradient_at(f, *args), expected, strict=True):
        assert_allclose(found, wanted)


def test_pairs_without_the_diagonal():
    def energy(points):
        distance = np.sqrt(((points[:, None] - points) ** 2).sum(-1))
        np.fill_diagonal(distance, np.inf)
        return (1 / distance).sum()

    (points,) = normal((4, 3))
    apart = points[:, None] - points
    expected = -2 * (apart / ((apart**2).sum(-1) + np.eye(4))[..., None] ** 1.5).sum(1)
    assert_allclose(gradient_at(energy, points)[0], expected)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.exp(x - x.max(1, keepdims=True)),
        lambda x: (e := np.exp(x - x.max(1, keepdims=True))) / e.sum(0),
        lambda x: (e := np.exp(x - x.max(1, keepdims=True))) / e.sum(1),
        lambda x: (e := np.exp(2 * (x - x.max()))) / np.sqrt(e.sum()),
        lambda x: np.log(np.exp(x - (m := x.max(0))).sum(0)) + 2 * m,
        lambda x: (e := np.exp(x - (m := x.max()))) / e.sum() + m,
    ],
)
def test_a_maximum_that_does_not_cancel_keeps_its_gradient(f):
    check_derivatives(f, *normal((4, 4)), run=interpreted)


def attention(q, k, v):
    scores = q @ np.swapaxes(k, -1, -2) * 0.125
    scores = np.where(np.tri(scores.shape[-1], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def test_the_gradient_of_attention_holds_no_scores(monkeypatch):
    def loss(q, k, v):
        scores = tdsl.where(tdsl.tri(q.shape[1], dtype=bool), q @ k.mT * 0.125, -np.inf)
        return np.sum((tdsl.softmax(scores) @ v) ** 2)

    program = tdsl.grad(loss, (0, 1, 2)).compile(*[tdsl.TensorSpec((12, 4096, 64), "float32")] * 3)
    assert "==" not in program.ir("fused")  # the maximum cancels
    assert "4096, 4096]" not in "".join(x for x in program.ir("fused").split("\n") if "global" in x)
    assert max(kernel.local_bytes for kernel in program.kernels) < 4096 * 4096
    monkeypatch.setattr("tdsl.passes.transforms.products.LARGE_MATRIX", 1)
    check_derivatives(attention, *normal(*[(2, 24, 5)] * 3))


def test_a_convolution_has_no_scatter_in_its_gradient():
    def loss(x, w):
        return np.sum(tdsl.conv2d(x, w, padding=1).reshape(2, 2, -1) ** 2)

    program = tdsl.grad(loss, (0, 1)).compile(*normal((2, 3, 8, 8), (4, 3, 3, 3)))
    assert "scatter" not in program.ir("legalized")


def test_higher_derivatives():
    third = tdsl.grad(tdsl.grad(tdsl.grad(lambda x: np.sin(2 * x))))
    assert_allclose(third(0.3), -8 * np.cos(0.6))
    # The inner derivative must not take the outer variable for its own.
    assert tdsl.grad(lambda x: x * tdsl.grad(lambda y: x + y)(x))(1.0) == 1
    (found,) = interpreted(lambda x: [tdsl.hessian(np.prod)(x)], np.array([0.0, 0, 3]))
    assert_array_equal(found, [[0, 3, 0], [3, 0, 0], [0, 0, 0]])
    # A cotangent that is zero only by chance still has a derivative.
    f = tdsl.hessian(lambda x: np.where(x > 0, (np.sqrt(x) - 1) ** 2, 0).sum())
    assert_allclose(interpreted(lambda x: [f(x)], np.array([1.0, -1]))[0], [[0.5, 0], [0, 0]])


@pytest.mark.parametrize("rows", [2, 40])
def test_jacobians_by_either_mode(rows):
    a, x, y = normal((rows, 2, 3), (2, 3), ())
    found = tdsl.jacobian(lambda x, y: {"z": np.sin(a * x).sum(1) * y}, (0, 1))(x, y)["z"]
    assert_allclose(found[0], np.einsum("rij,jk->rjik", np.cos(a * x) * a * y, np.eye(3)))
    assert_allclose(found[1], np.sin(a * x).sum(1))


def test_transformations_nest_in_any_order():
    def loss(w, x):
        return np.tanh(x @ w) ** 2

    w, x = normal((3,), (5, 3))
    y = np.tanh(x @ w)
    each = (2 * y * (1 - y * y))[:, None] * x
    curvature = np.einsum("n,ni,nj->nij", 2 * (1 - y * y) * (1 - 3 * y * y), x, x)

    def nested(w, x):
        def total(w):
            return tdsl.vmap(loss, (None, 0))(w, x).sum()

        return (
            tdsl.vmap(tdsl.grad(loss), (None, 0))(w, x),
            tdsl.grad(total)(w),
            tdsl.vmap(tdsl.hessian(loss), (None, 0))(w, x),
            tdsl.jvp(tdsl.grad(total), (w,), (w,))[1],
            tdsl.grad(lambda u: tdsl.jvp(total, (u,), (w,))[1])(w),
        )

    expected = each, each.sum(0), curvature, curvature.sum(0) @ w, curvature.sum(0) @ w
    for found, wanted in zip(tdsl.op(nested)(w, x), expected, strict=True):
        assert_allclose(found, wanted)


def test_jvp_and_vjp_outside_an_op():
    x, t = normal((4,), (4,))
    assert_allclose(tdsl.jvp(np.sin, (x,), (t,)), [np.sin(x), np.cos(x) * t])
    expected = np.exp(x) * t
    value, pullback = tdsl.vjp(lambda x: {"y": np.exp(x)}, x)
    x[:] = value["y"][:] = 0
    assert_allclose(pullback({"y": t})[0], expected)


def test_a_pullback_is_of_the_call_that_made_it():
    rng, state = np.random.default_rng(0), {"scale": np.full(4, 2.0), "calls": 0}

    def f(x):
        state["calls"] += 1
        return x * state["scale"] * rng.normal(size=4)

    value, pullback = tdsl.vjp(f, np.ones(4))
    state["scale"][:] = 5
    assert_allclose(pullback(np.ones(4))[0], value)
    assert state["calls"] == 1


@dataclass(frozen=True)
class Spring:
    stiffness: float
    rest: np.ndarray
    name: str = "steel"

    def energy(self, x):
        return self.stiffness * np.sum((x - self.rest) ** 2)


def test_dataclasses():
    x, rest = normal((2, 3), (2, 3))
    found = tdsl.grad(Spring.energy)(Spring(2.0, rest), x)
    assert (type(found), found.name) == (Spring, "steel")
    assert_allclose(found.stiffness, np.sum((x - rest) ** 2))
    assert_allclose(found.rest, 4 * (rest - x))
    each = tdsl.vmap(Spring.energy, (Spring(None, 0), 0))(Spring(2.0, rest), x)
    assert_allclose(each, 2 * np.sum((x - rest) ** 2, 1))
    assert_allclose(tdsl.grad(Spring(2.0, rest).energy)(x), 4 * (x - rest))


def test_a_number_is_never_taken_for_a_constant():
    assert_allclose(tdsl.grad(lambda x: math.sin(float(x)) * x)(2.0), np.sin(2) + 2 * np.cos(2))
    with pytest.raises(tdsl.TraceError):
        tdsl.grad(lambda x: statistics.NormalDist().inv_cdf(x) * x)(np.float64(0.3))


def test_a_transformed_op_can_be_pickled():
    copy = pickle.loads(pickle.dumps(tdsl.vmap(tdsl.grad(np.multiply, 1), (0, None))))
    assert_array_equal(copy(np.arange(3.0), 2.0), [0, 1, 2])


def test_a_complex_gradient_is_conjugated_as_in_jax():
    assert_allclose(tdsl.grad(lambda z: np.sum(np.abs(z) ** 2))(np.array([1 + 2j])), [2 - 4j])


def test_the_axes_of_vmap():
    def f(pair, scale, shift):
        return {"y": pair["a"] * pair["b"] * scale + shift, "n": pair["b"].sum()}

    a, b, shift = normal((3, 4), (3,), (4,))
    mapped = tdsl.vmap(f, ({"a": -1, "b": None}, None), {"y": 1, "n": None})
    found = mapped({"a": a, "b": b}, 2, shift=shift)
    assert_allclose(found["y"], a * b[:, None] * 2 + shift)
    assert_allclose(found["n"], b.sum())
    outer = tdsl.vmap(tdsl.vmap(lambda x, y: (x - y, 1), (None, 0)), (0, None))
    for rows in (b, b[:1], b[:0]):
        assert_allclose(outer(rows, shift), [rows[:, None] - shift, np.ones((len(rows), 4))])


def test_vmap_updates_its_rows_and_checks_their_indices():
    def mark(row, at):
        row[at] = -1

    x = np.zeros((2, 3))
    tdsl.vmap(mark)(x, np.array([2, 0]))
    assert_array_equal(x, [[0, 0, -1], [-1, 0, 0]])
    with pytest.raises(IndexError):
        tdsl.vmap(mark)(x, np.array([1, 3]))


@tdsl.custom_vjp
def scaled(x, factor):
    return np.sin(x) * factor


scaled.defvjp(
    lambda x, factor: (scaled(x, factor), (np.cos(x), factor)),
    lambda kept, g: (10 * g * kept[0] * kept[1], (3 * g).sum()),
)


def test_a_custom_rule_holds_under_every_transformation():
    def everything(x, k):
        def total(x, k):
            return scaled(x, k).sum()

        return (
            scaled(x, k),
            *tdsl.grad(total, (0, 1))(x, k),
            *tdsl.grad(lambda x, k: tdsl.vmap(total, (0, None))(x, k).sum(), (0, 1))(x, k),
            tdsl.vmap(tdsl.grad(total), (0, None))(x, k),
            tdsl.jvp(lambda x: scaled(x, k), (x,), (x,))[1],
            tdsl.hessian(total)(x[0], k),
        )

    x, k = normal((2, 3), ())
    slope = 10 * np.cos(x) * k
    expected = (
        np.sin(x) * k,
        slope,
        18,
        slope,
        18,
        slope,
        slope * x,
        np.diag(-10 * np.sin(x[0]) * k),
    )
    for found, wanted in zip(interpreted(everything, x, k), expected, strict=True):
        assert_allclose(found, wanted)
    assert_allclose(scaled(x, k), expected[0])


def test_a_custom_rule_with_fixed_arguments():
    clipped = tdsl.custom_vjp(lambda limit, x: x, nondiff_argnums=(0,))
    clipped.defvjp(lambda limit, x: (x, None), lambda limit, _, g: (np.clip(g, -limit, limit),))
    assert_allclose(gradient_at(lambda x: clipped(1.5, x) ** 2, [0.5, 3])[0], [1, 1.5])


@tdsl.scalar
def cube(x):
    return x**3


X = np.ones(3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tdsl.grad(np.sum)(np.arange(3)), TypeError, "argument 0 has the integer"),
        (lambda: tdsl.grad(np.sin)(3), TypeError, "argument 0 has the integer"),
        (lambda: tdsl.grad(np.sin)(X), TypeError, r"scalar, not an array of shape \(3,\)"),
        (lambda: tdsl.grad(lambda x: (x[0], x))(X), TypeError, "has_aux"),
        (lambda: tdsl.grad(lambda x: x.argmax())(X), TypeError, "must be a real float"),
        (lambda: tdsl.grad(np.sum, 1)(X), TypeError, "there are 1 positional"),
        (lambda: tdsl.grad(np.sum, has_aux=True)(X), TypeError, "must return a pair"),
        (lambda: tdsl.grad(lambda x: cube(x).sum())(X), TypeError, "cube has no derivative"),
        (lambda: tdsl.jvp(cube, (X,), (X,)), TypeError, "cube has no derivative"),
        (lambda: tdsl.grad(lambda x: (x.view(int) + 1).view(float).sum())(X), TypeError, "bits"),
        (lambda: tdsl.jvp(np.sin, (X,), (X[1:],)), ValueError, r"shape \(2,\), where \(3,\)"),
        (lambda: tdsl.jvp(np.sin, X, X), TypeError, "must be tuples"),
        (lambda: tdsl.vmap(np.add)(X, X[1:]), ValueError, "differ in length: 3 and 2"),
        (lambda: tdsl.vmap(np.add)(X, 2.0), ValueError, "cannot map axis 0"),
        (lambda: tdsl.vmap(np.add, (0,))(X, X), ValueError, "1 items for 2 arguments"),
        (lambda: tdsl.vmap(np.sin, None)(X), ValueError, "maps no argument"),
        (lambda: tdsl.vmap(np.sin, 0, None)(X), TypeError, "differs between examples"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    assert isinstance(caught.value, tdsl.Error)


def test_what_has_no_rule_may_be_used_where_no_derivative_flows():
    found = gradient_at(lambda x: np.where(cube(x) > 1, x, 0) * cube(tdsl.stop_gradient(x)), [1, 2])
    assert_array_equal(found[0], [0, 8])

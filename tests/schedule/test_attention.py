"""The online softmax on a CPU, against NumPy in float64."""

import numpy as np
import pytest

import tdsl
from tests.schedule.test_products import any_cpu, fenced  # noqa: F401


def normal(*shapes, dtype="float32"):
    random = np.random.default_rng(0)
    return [fenced(random.standard_normal(shape).astype(dtype)) for shape in shapes]


def before(scores, v):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def after(scores, v):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights @ v / weights.sum(-1, keepdims=True)


def guarded(scores, v):
    peak = scores.max(-1, keepdims=True)
    weights = np.exp(scores - np.where(peak == -np.inf, 0, peak))
    return weights @ v / np.where(peak == -np.inf, 1, weights.sum(-1, keepdims=True))


MASKS = {
    "none": lambda s, i, j: s,
    "causal": lambda s, i, j: np.where(j <= i, s, -np.inf),
    "empty first row": lambda s, i, j: np.where(j < i, s, -np.inf),
    "window": lambda s, i, j: np.where(abs(i - j) < 20, s, -np.inf),
    "large number": lambda s, i, j: np.where(j <= i, s, -1e9),
    "added": lambda s, i, j: s + np.where(j <= i, 0, -np.inf).astype(s.dtype),
}


def attention(mask, weigh=before):
    def attend(q, k, v):
        i, j = np.arange(q.shape[-2])[:, None], np.arange(k.shape[-2])
        return weigh(MASKS[mask](q @ k.mT * 0.25, i, j), v)

    return attend


def check(function, *arrays, plan="online softmax", op=None, scale=1.0):
    op = op or tdsl.op(function)
    with np.errstate(all="ignore"):
        expected = function(*(x.astype(float) if x.dtype.kind == "f" else x for x in arrays))
    np.testing.assert_allclose(op(*arrays), expected, rtol=0, atol=3e-6 * scale)
    assert plan in op.compile(*arrays).ir("scheduled")


@pytest.mark.parametrize("mask", MASKS)
def test_what_is_not_finite_spreads_from_under_a_mask(mask):
    function = attention(mask)
    op, plan = tdsl.op(function), "online" if mask == "none" else "skipping"
    for operand, value in [(0, 1), (0, np.nan), (1, np.nan), (1, np.inf), (2, np.nan), (2, np.inf)]:
        arrays = normal((2, 277, 19), (2, 301, 19), (2, 301, 13))
        arrays[operand][1, 270, 5] = value
        check(function, *arrays, plan=plan, op=op)


@pytest.mark.parametrize("weigh", [after, guarded])
def test_other_spellings(weigh):
    check(attention("empty first row", weigh), *normal((150, 16), (150, 16), (150, 24)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_any_processor(any_cpu, dtype):  # noqa: F811
    check(attention("causal"), *normal((203, 9), (203, 9), (203, 11), dtype=dtype))


@pytest.mark.parametrize("dtype", ["bool", "float32"])
def test_a_mask_that_is_data(dtype):
    def attend(q, k, v, mask):
        scores = q @ k.mT / np.sqrt(q.shape[-1])  # in float64 from here on
        return before(np.where(mask, scores, -np.inf) if dtype == "bool" else scores + mask, v)

    mask = np.tri(211, dtype=bool)
    mask = mask if dtype == "bool" else np.where(mask, *normal(mask.shape), np.float32(-1e4))
    check(attend, *normal(*[(3, 211, 8)] * 3), fenced(mask), plan="skipping")


def test_heads_that_share_keys_and_lie_in_any_order():
    def attend(q, k, v, w):
        k, v = (np.repeat(each, 2, axis=0) for each in (k, v))
        heads = attention("causal")(q.transpose(1, 0, 2), k, v)
        return heads.transpose(1, 0, 2).reshape(len(q), -1) @ w

    q, k, v, w = normal((70, 4, 16), (2, 16, 70), (2, 16, 70), (64, 40))
    check(attend, q[::-1], k.mT, v.mT, w, scale=10)


def test_huge_values_do_not_overflow():
    q, k, v = normal((64, 8), (400, 8), (400, 8))
    check(attention("none"), q * 0, k, abs(v) * np.float32(5e37), scale=5e37)


def test_weights_with_another_use_are_kept():
    def attend(q, k, v):
        scores = q @ k.mT
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weighted = weights @ v
        return weighted / weights.sum(-1, keepdims=True) + weighted

    check(attend, *normal(*[(64, 16)] * 3), plan="results in registers", scale=10)


def test_threads_change_no_bit():
    op, arrays = tdsl.op(attention("causal")), normal(*[(300, 16)] * 3)
    threads, expected = tdsl.get_num_threads(), op(*arrays)
    try:
        tdsl.set_num_threads(5)
        np.testing.assert_array_equal(op(*arrays), expected)
    finally:
        tdsl.set_num_threads(threads)

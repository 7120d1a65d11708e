"""Conveniences that an op reaches through `np.*` only."""

import numpy as np
import pytest

import tdsl
from tests.lang.harness import check, run, sample

TABLE = np.arange(4.0) ** 2


def with_nan(x):
    return np.where(x == x.max(), np.nan, x)


def filled(target, values):
    target[1:] = values
    return target


PROGRAMS = [
    lambda x: np.r_[0, x[0], 1.5],
    lambda x: np.r_[x[0, -1], x[0, :-1], x.shape[0]],
    lambda x: np.r_[0:3, x[0], [1, 2], 0:1:3j],
    lambda x: np.r_[x, x[:1]][np.r_[0, 2:4]],
    lambda x: (np.c_[x, np.ones(len(x))], np.c_[x[0]], np.c_[x[None], x[None]], np.c_[x[0, 0], 2]),
    lambda x: (np.take(TABLE, x.argmax(1)), np.take(TABLE, indices=x.argmin(1))),
    lambda x: (filled(np.zeros_like(TABLE), x[:, 0]), filled(np.copy(TABLE), x[:, 0])),
    lambda x: np.dsplit(x[None], 2),
    lambda x: [np.delete(x, at, 1) for at in (0, -1, 2, [0, 2], slice(1, 3), TABLE > 2)],
    lambda x: np.delete(x, 5),
    lambda x: np.choose(x.argmax(0), [x, 2, x[0]]),
    lambda x: [np.choose(x.astype(int), [x, -x], mode=mode) for mode in ("wrap", "clip")],
    lambda x: [np.unravel_index(x.argmax(), x.shape, order) for order in "CF"],
    lambda x: [np.ravel_multi_index((x.argmax(0), 2), x.shape, order=order) for order in "CF"],
    lambda x: np.putmask(x, x < 0, 0),
    lambda x: np.putmask(x, x < 0, x * x),
    lambda x: np.putmask(x.T, x.T < 0, [1, 2, 3, 4, 5]),
    lambda x: [np.linalg.matrix_power(x[:, 1:].astype(int), n) for n in (0, 1, 2, 5)],
    lambda x: (np.nanargmax(with_nan(x)), np.nanargmin(with_nan(x), 1, keepdims=True)),
    lambda x: (np.nancumsum(with_nan(x)), np.nancumprod(with_nan(x), 1)),
    lambda x: (x[np.triu_indices_from(x, k=1)], x[np.diag_indices_from(x[:, 1:])]),
]


@pytest.mark.parametrize("function", PROGRAMS)
def test_as_numpy(function):
    check(function, sample(3, 4, dtype="float32"), rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: np.r_["0,2", x, x], TypeError),
        (lambda x: np.choose(x.argmax() - 99, [x, x]), ValueError),
        (lambda x: np.unravel_index(x.argmax() + 99, x.shape), ValueError),
        (lambda x: np.nanargmax(x * np.nan), ValueError),
        (lambda x: np.linalg.matrix_power(x, 2), ValueError),
    ],
)
def test_refusals(function, kind):
    joiner = np.r_
    with pytest.raises(kind) as caught:
        run(function, sample(3, 4))
    assert isinstance(caught.value, tdsl.Error)
    assert np.r_ is joiner

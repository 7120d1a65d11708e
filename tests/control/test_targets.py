"""Where a target cannot run a loop, it is unrolled, or refused if it depends on data."""

import numpy as np
import pytest

import tdsl
from tests.lang.harness import assert_same

X = np.arange(24, dtype=np.float32).reshape(6, 4)


def repeated(x, n):
    for k in range(n):
        x = x * 0.5 + k
    return x


def prefixes(x):
    return np.stack([x[: i + 1].sum(0) for i in range(len(x))])


def test_a_modeled_device():
    for function, args in ((repeated, (X, 20)), (prefixes, (X,))):
        assert_same(tdsl.op(function, device="wormhole_n150")(*args), function(*args))


def test_dask():
    x = pytest.importorskip("dask.array").from_array(X, chunks=(2, 4))
    assert_same(tdsl.op(repeated)(x, 20).compute(), repeated(X, 20))
    with pytest.raises(tdsl.TraceError, match="does not go with Dask"):
        tdsl.op(lambda x: x * 2 if x.sum() > 0 else x)(x)

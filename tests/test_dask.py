import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from distributed import Client, LocalCluster

import tdsl

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((2, 11, 8))
TABLE = RANDOM.standard_normal((11, 8))
ROWS, COLUMNS = (4, 6, 1), (3, 5)


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def chunked(array, chunks=(ROWS, COLUMNS)):
    return da.from_array(array, chunks)


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def with_zeroed_column(x):
    y = x * 2
    y[:, 3] = 0
    return y


def assert_matches(lazy, expected):
    assert isinstance(lazy, da.Array)
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    result = lazy.compute()
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(result, expected, rtol=1e-5 if lazy.dtype == "f4" else 1e-12)


CASES = {
    "elementwise": (lambda x: np.tanh(x) * 2, (ROWS, COLUMNS)),
    "transpose": (lambda x: x.T + 1, (COLUMNS, ROWS)),
    "softmax": (softmax, (ROWS, (8,))),
    "centering": (lambda x: x - x.mean(0), ((11,), COLUMNS)),
    "scan": (lambda x: x.cumsum(0), ((11,), COLUMNS)),
    "stencil": (lambda x: x[1:] - x[:-1], ((10,), COLUMNS)),
    "flip": (lambda x: x[:, ::-1] + x, (ROWS, (8,))),
    "reshape": (lambda x: x.reshape(11, 2, 4), (ROWS, (2,), (4,))),
    "concatenate": (lambda x: np.concatenate([x, -x], 1), (ROWS, (16,))),
    "scatter": (with_zeroed_column, (ROWS, (8,))),
    "one row": (lambda x: x - x[5], (ROWS, COLUMNS)),
    "extents": (lambda x: x / x.shape[0] if x.shape[0] > 10 else -x, (ROWS, COLUMNS)),
    "positions": (lambda x: np.tril(x, 1), (ROWS, COLUMNS)),
    "captured array": (lambda x: x * TABLE, (ROWS, COLUMNS)),
    "sum": (lambda x: x.sum(0), (COLUMNS,)),
    "mean": (lambda x: (x * x).mean(), ()),
    "norm": (lambda x: np.sqrt((x * x).sum(1, keepdims=True)), (ROWS, (1,))),
    "variance": (lambda x: x.var(0), (COLUMNS,)),
    "float32 variance": (lambda x: (x + 100).astype("f4").std(), ()),
    "product": (lambda x: x.prod(1), (ROWS,)),
    "any": (lambda x: (x > 1.5).any(0), (COLUMNS,)),
    "wrapping sum": (lambda x: (x * 40).astype("i1").sum(0, dtype="i1"), (COLUMNS,)),
    "argmax with ties": (lambda x: np.rint(x).argmax(0), (COLUMNS,)),
    "argmin with NaN": (lambda x: np.where(x > 1.2, np.nan, x).argmin(), ()),
    "matmul": (lambda x: x @ TABLE.T, (ROWS, (11,))),
    "gram matrix": (lambda x: x.T @ x, ((8,), (8,))),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_chunks(name):
    function, chunks = CASES[name]
    lazy = tdsl.op(function)(chunked(X))
    assert lazy.chunks == chunks
    assert_matches(lazy, function(X))


def test_nothing_runs_early_and_a_block_needs_only_its_own_input():
    loaded = []

    def load(block, block_id=None):
        loaded.append(block_id)
        return block

    ids = np.arange(22).reshape(11, 2) % 11
    source = chunked(ids, (ROWS, 2)).map_blocks(load, meta=ids[:0])
    lazy = tdsl.op(lambda table, ids: table[ids])(X, source)
    assert tdsl.op(softmax).output_specs(source * 0.5) == (tdsl.TensorSpec((11, 2), "float64"),)
    assert not loaded
    np.testing.assert_array_equal(lazy.blocks[1].compute(), X[ids[4:10]])
    assert loaded == [(1, 0)]


@pytest.mark.parametrize("function", [np.sum, np.mean, np.var, np.argmax])
def test_a_reduction_never_joins_the_blocks(function):
    sizes = []

    class Measure(dask.callbacks.Callback):
        def _posttask(self, key, result, *rest):
            sizes.append(np.size(result) if isinstance(result, np.ndarray) else 0)

    lazy = tdsl.op(lambda x: function(x))(da.ones((40, 40), chunks=10, dtype="f4"))
    with Measure():
        assert lazy.compute(optimize_graph=False) == function(np.ones((40, 40)))
    assert max(sizes) == 100


def test_mixed_arguments_and_nested_results():
    def function(x, y, *, bias, scale, axis):
        z = x * y * scale + bias
        return {"z": z, "more": (z.max(axis), -z, None)}

    options = {"bias": Y[0], "scale": 0.5, "axis": 1}
    lazy = tdsl.op(function)(chunked(X), chunked(Y, ((0, 11), (1, 1, 6))), **options)
    expected = function(X, Y, **options)
    assert lazy["z"].chunks == (ROWS, (1, 1, 6))
    assert_matches(lazy["z"], expected["z"])
    assert_matches(lazy["more"][0], expected["more"][0])
    assert_matches(lazy["more"][1], expected["more"][1])
    assert lazy["more"][2] is None


def test_an_axis_that_meets_itself_is_joined():
    square = X[:8]
    assert_matches(tdsl.op(lambda x: x + x.T)(chunked(square, 3)), square + square.T)


def test_one_position_of_an_axis_that_the_result_has_too():
    op = tdsl.op(lambda x: tdsl.compute(x.shape, lambda i, j: x[i, j] - x[7, j]))
    assert_matches(op(chunked(X)), X - X[7])


def test_empty_byte_swapped_and_0d_arrays():
    assert_matches(tdsl.sum(chunked(X[:0], (1, 3)), 0), np.zeros(8))
    assert_matches(tdsl.negative(chunked(X.astype(">f8"))), -X)
    assert_matches(tdsl.exp(da.zeros(())), np.float64(1))


def test_calls_that_differ_do_not_share_keys():
    op, x = tdsl.op(lambda x, scale: x * scale), chunked(X)
    assert op(x, 2.0).name == op(x, 2.0).name
    assert_matches(op(x, 2.0) - op(x, 3.0), X * 2 - X * 3)


def test_an_index_out_of_range_raises_when_computed():
    ids = chunked(np.array([0, 1, 2, 99]), 2)
    for function in (lambda x, ids: x[ids], lambda x, ids: x[ids].sum()):
        with pytest.raises(IndexError):
            tdsl.op(function)(X, ids).compute()


def test_refusals():
    def increment(x):
        x += 1

    x = chunked(X)
    with pytest.raises(tdsl.Error, match="updates x"):
        tdsl.op(increment)(x)
    with pytest.raises(tdsl.Error, match="out="):
        tdsl.op(softmax)(x, out=np.empty_like(X))
    with pytest.raises(tdsl.ShapeError, match="compute_chunk_sizes"):
        tdsl.exp(x[x > 0])
    with pytest.raises(tdsl.ShapeError, match="broadcast"):
        tdsl.add(x, x.T)


def test_on_a_cluster_of_two_processes():
    @tdsl.scalar
    def halve_if_positive(x):
        return x / 2 if x > 0 else x

    op, x = tdsl.op(lambda x: softmax(x * TABLE)), chunked(X)
    options = {"n_workers": 2, "threads_per_worker": 2, "host": "127.0.0.1"}
    options |= {"dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        lazy = [op(x), tdsl.sum(x, 0), tdsl.op(lambda x: halve_if_positive(x))(x)]
        results = client.gather(client.compute(lazy))
        results.append(client.submit(op, X).result())
    expected = [softmax(X * TABLE), X.sum(0), np.where(X > 0, X / 2, X), softmax(X * TABLE)]
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-12)


@pytest.mark.parametrize("mode", ["forbidden", "parallelized", "allowed"])
def test_xarray_apply_ufunc(mode):
    array = xr.DataArray(X, dims=("time", "station"))
    array = array if mode == "forbidden" else array.chunk(station=3)
    core = {"input_core_dims": [["time"]], "output_core_dims": [["time"]]}
    result = xr.apply_ufunc(tdsl.op(softmax), array, dask=mode, **core)
    assert result.dims == ("station", "time")
    assert result.chunks == (None if mode == "forbidden" else ((3, 3, 2), (11,)))
    np.testing.assert_allclose(result.values, softmax(X.T), rtol=1e-12)


def test_dask_is_not_imported_by_an_ordinary_call():
    code = "import sys, tdsl; tdsl.exp([1.0]); assert 'dask' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)

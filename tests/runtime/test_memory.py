"""Allocation: reuse, alignment, failure, and no leaks."""

import contextlib
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tdsl

negate = tdsl.op(lambda x: -x)


def test_large_results_are_aligned_and_ordinary():
    x = np.arange(100_000.0)
    result = negate(x)
    assert result.ctypes.data % 64 == 0 and result.flags.owndata and result.base is None
    result.resize(300_000, refcheck=False)
    assert_array_equal(result, np.concatenate([-x, np.zeros(200_000)]))
    assert np._core.multiarray.get_handler_name() == "default_allocator"


def test_a_block_is_reused_only_once_its_array_is_gone():
    x = np.arange(77_777.0)
    first = negate(x)
    address, view = first.ctypes.data, first[5:]
    del first
    second = negate(2 * x)
    assert_array_equal(view, -x[5:])
    del view
    assert negate(x).ctypes.data == address != second.ctypes.data


def test_many_live_results_of_many_sizes():
    arrays = [np.full(5000 + 997 * (n % 23), float(n)) for n in range(60)]
    for _ in range(3):
        results = [negate(x) for x in arrays]
        assert all((result == -n).all() for n, result in enumerate(results))


def test_temporaries_beyond_memory():
    """At 2**31 their bytes wrap to 0 in 64 bits, and at 2**32 so does the count of elements."""
    f = tdsl.op(lambda x: np.cumsum(np.cumsum(x[:, None] * x, 0), 1)[::-1].max(0)[:2])
    for bits in (32, 24, 31, 32):
        with pytest.raises(MemoryError, match="could not allocate"):
            f(np.broadcast_to(np.float32(1), (1 << bits,)))


def test_a_result_beyond_memory():
    x = np.broadcast_to(np.float32(1), (1 << 25, 1 << 25))
    with pytest.raises(MemoryError, match="Unable to allocate"):
        negate(x)
    assert np._core.multiarray.get_handler_name() == "default_allocator"


def test_no_path_through_a_call_leaks():
    x, out, positions = np.ones(5), np.ones(5), np.array([9])
    pair = tdsl.op(lambda x, n: (x * n, x.sum()))
    named, pick = tdsl.op(lambda x: {"x": x}), tdsl.op(lambda x, positions: x[positions])

    def calls(number):
        for n in range(number):
            negate(x), negate(x, out=out), negate(x, out=x), pair(x, n), named(x)
            with contextlib.suppress(IndexError):
                pick(x, positions)
            with contextlib.suppress(ValueError):
                negate(x, out=out[1:])

    def references():
        return [sys.getrefcount(each) for each in (x, out, x.dtype, pair._cache.variants[0])]

    calls(10)
    before = references()
    tracemalloc.start()
    try:
        calls(2000)
        assert tracemalloc.get_traced_memory()[0] < 20_000
    finally:
        tracemalloc.stop()
    assert references() == before

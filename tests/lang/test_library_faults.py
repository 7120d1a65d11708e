"""A call that fails, in a callback, in a library or for memory, leaves nothing behind."""

import gc
import subprocess
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import tdsl
from tests.lang.harness import check


def grows_by(action):
    """The bytes that twenty more runs keep, once the caches are warm."""
    tracemalloc.start()
    try:
        held = []
        for runs in (3, 20):
            for _ in range(runs):
                action()
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
        return held[1] - held[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_in_a_callback(error):
    def picky(x):
        if x[0] < 0:
            raise error
        return x

    def f(x):
        kept = np.exp(x[x > -1])
        return tdsl.callback(picky, x, x * 2) + kept.sum()

    op, arguments = tdsl.op(f), []

    def fail():
        x = -np.ones(50_000) / 2
        arguments.append(weakref.ref(x))
        with pytest.raises(error):
            op(x)

    assert grows_by(fail) < 100_000
    assert not any(each() is not None for each in arguments)
    check(f, np.ones(50_000), rtol=1e-12, runner=op)


@pytest.mark.parametrize("function", [np.linalg.cholesky, np.linalg.eigvals])
def test_an_error_in_a_library(function):
    def f(x):
        return abs(function(x * 2)).sum()

    op, good = tdsl.op(f), np.tile(np.eye(12), (300, 1, 1))
    bad = good.copy()
    bad[-1, 3, 3] = -np.inf

    def fail():
        with pytest.raises(np.linalg.LinAlgError):
            op(bad)

    assert grows_by(fail) < 100_000
    check(f, good, rtol=1e-12, runner=op)


def run(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it caps the address space")
def test_sizes_from_data_under_a_cap_on_memory():
    run("""
import resource, numpy as np, pytest, tdsl
cases = [
    (lambda k: np.bincount(k).sum(), 1 << 40),
    (lambda k: np.repeat(k, k), 1 << 31),
    (lambda k: np.repeat(k, k), (1 << 63) - 1),
    (lambda k: np.sort(np.zeros((k[0], k[1]))), 1 << 40),
]
small, ops = np.array([2, 3, 2]), [tdsl.op(f) for f, _ in cases]
wanted = [op(small) for op in ops]
fft, row = tdsl.op(lambda x: np.fft.fft(x)), np.ones(3_000_017, complex)
fft(row[:101])
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (250 << 20), -1))
for op, (_, size), result in zip(ops, cases, wanted):
    pytest.raises(MemoryError, op, np.array([size, size, 2]))
    assert np.array_equal(op(small), result)
pytest.raises(MemoryError, fft, row)  # the result fits, and the library's work space does not
assert np.allclose(fft(row[:101])[0], 101)
""")


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a signal")
def test_ctrl_c_stops_a_loop_of_library_calls():
    run("""
import signal, numpy as np, pytest, tdsl
def spin(x, _):
    return np.sort(np.fft.ifft(np.fft.fft(x)).real)
op = tdsl.op(lambda x, n: tdsl.fori_loop(0, n, lambda k, x: spin(x, k), x))
x = np.ones((64, 500))
op(x, 2)
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.2)
pytest.raises(KeyboardInterrupt, op, x, 1 << 19)
assert np.allclose(op(x, 2), 1)
""")

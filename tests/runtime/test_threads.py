"""The worker pool, and living with threads, signals, forks and exits."""

import ctypes
import os
import platform
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tdsl
from tdsl.runtime.host import cpu_quotas

X = np.random.default_rng(0).standard_normal((701, 301)).astype(np.float32)
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")


def test_any_number_of_threads_gives_the_same_bits(threads):
    def function(x):
        return x.sum(), x.sum(0), np.exp(x).sum(1)

    f = tdsl.op(function)
    threads(1)
    expected = f(X)
    for number in (2, 3, 16):
        threads(number)
        for each in (f, tdsl.op(function)) if number == 3 else (f,):
            for got, wanted in zip(each(X), expected, strict=True):
                assert_array_equal(got, wanted)


def test_every_unit_runs_exactly_once(threads):
    @tdsl.op
    def increment(x):
        x += 1

    counts = np.zeros(300_007, np.int32)
    for call in range(300):
        threads(1 + call % 7)
        increment(counts)
    assert (counts == 300).all()


def test_eight_threads_calling_and_compiling(threads):
    threads(3)
    f = tdsl.op(lambda x, n: (x * n).max(1))
    barrier = threading.Barrier(8)

    def work(n):
        barrier.wait()
        expected = (X * n).max(1)
        return all(np.array_equal(f(X, n), expected) for _ in range(40))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))
    assert f.cache_info().compiles == 1


def test_clearing_the_cache_under_a_running_call():
    f = tdsl.op(lambda x: x + 1)
    with ThreadPoolExecutor(1) as pool:
        calls = pool.submit(lambda: all(np.array_equal(f(X), X + 1) for _ in range(30)))
        for _ in range(5):
            f(X), f.cache_clear()
        assert calls.result()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no interval timer here")
def test_a_signal_is_noticed_between_kernels():
    @tdsl.op
    def chain(x):
        for _ in range(12):
            x = x @ x
        return x

    def interrupt(*_):
        raise KeyboardInterrupt

    x, out = np.eye(1200, dtype=np.float32), np.zeros((1200, 1200), np.float32)
    program = chain.compile(x)
    before = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
            program(x, out=out)
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert not out.any()
    assert_array_equal(chain(x[:50, :50].copy()), np.eye(50))


@needs_fork
def test_fork_while_other_threads_call_and_compile(run_script):
    source = """
        import os, signal, threading
        x = np.ones((500, 500))
        f = tdsl.op(lambda x: x + 1)
        f(x)
        def call():
            while True:
                f(x)
        def compile_():
            for n in range(10**6):
                tdsl.op(lambda x: np.exp(x) * n)(x)
        for target in (call, compile_):
            threading.Thread(target=target, daemon=True).start()
        for n in range(5):
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(int(f(x).sum() != 500_000 or tdsl.op(lambda x: x - n)(x)[9, 9] != 1 - n))
            print(os.waitpid(child, 0)[1], end="")
    """
    assert run_script(source, TDSL_NUM_THREADS="3") == "00000"  # and it exits under both threads


def test_spawn_and_an_idle_pool(run_script):
    source = """
        import multiprocessing, time
        @tdsl.op
        def double(x):
            return 2 * x
        if __name__ == "__main__":
            x = np.ones(1 << 20)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(double, [x[:3]]), tdsl.get_num_threads())
            double(x)
            time.sleep(0.1)
            before = time.process_time()
            time.sleep(0.3)
            print(time.process_time() - before < 0.05)
    """
    printed = run_script(source, TDSL_NUM_THREADS="4", OPENBLAS_NUM_THREADS="1")
    assert printed.splitlines() == ["[2. 2. 2.] 4", "True"]


@pytest.mark.parametrize("number", [0, -1, 10**6])
def test_wrong_numbers_of_threads(number):
    with pytest.raises(ValueError, match="from 1 to"):
        tdsl.set_num_threads(number)


@pytest.mark.parametrize(
    ("own", "open_mp", "expected"), [("", "7,2", 7), ("3", "7", 3), ("", "many", 5), ("", "0", 5)]
)
def test_the_default_number_of_threads(monkeypatch, own, open_mp, expected):
    monkeypatch.setenv("TDSL_NUM_THREADS", own)
    monkeypatch.setenv("OMP_NUM_THREADS", open_mp)
    monkeypatch.setattr("tdsl.runtime.host._threads", None)
    monkeypatch.setattr("tdsl.runtime.host._available_cores", lambda: 5)
    assert tdsl.get_num_threads() == expected


def test_workers_round_as_the_caller_does(threads):
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    is_x86 = platform.machine() == "x86_64"
    towards_zero = 0x300 if sys.platform == "win32" else 0xC00 if is_x86 else 0xC00000
    threads(3)
    f, x = tdsl.op(lambda x, y: x / y), np.ones(3_000_000, np.float32)
    y = x * 3
    nearest = f(x, y)
    assert library.fesetround(towards_zero) == 0
    try:
        rounded_down = [f(x, y) for _ in range(5)]
    finally:
        library.fesetround(0)
    assert all((each < nearest).all() for each in rounded_down)
    assert_array_equal(f(x, y), nearest)


def test_quotas_of_control_groups(tmp_path):
    files = {
        "self": "0::/pod/box\n3:cpu,cpuacct:/old\n2:memory:/old\n",
        "pod/box/cpu.max": "max 100000",
        "pod/cpu.max": "250000 100000",
        "cpu,cpuacct/old/cpu.cfs_quota_us": "50000",
        "cpu,cpuacct/old/cpu.cfs_period_us": "100000",
        "cpu,cpuacct/cpu.cfs_quota_us": "-1",
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cpu_quotas(tmp_path / "self", tmp_path)) == [3, 1]
    assert list(cpu_quotas(tmp_path / "absent", tmp_path)) == []


def test_a_python_without_the_gil_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    monkeypatch.setattr("tdsl.runtime.host._runtime", None)
    with pytest.raises(tdsl.DeviceError, match="PYTHON_GIL=1"):
        tdsl.op(lambda x: x + 1)(X)

"""Processes that share a disk cache, are killed, are interrupted, or run out of memory."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tdsl
from tdsl.lang.tracer.tracing import is_tracing
from tests.trust.fences import no_disk_cache

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or caps address space")


def start(source, **variables):
    source = "import os, numpy as np, tdsl\n" + textwrap.dedent(source)
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | variables
    command = [sys.executable, "-c", source]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)


def printed(process):
    return process.communicate(timeout=300)[0].split()


def test_processes_fill_one_cache_while_one_dies_in_a_write(tmp_path):
    source = """
        import io
        class Dying(io.FileIO):
            def write(self, contents):
                super().write(contents[: len(contents) // 2])
                os._exit(9)
        def opened(path, mode, **options):
            return (Dying if "x" in mode else open)(path, mode, **options)
        tdsl.op(lambda x: -x)(np.ones(3))
        if os.environ["DIES"]:
            tdsl.runtime.disk.open = opened
        compiles = 0
        for k in range(4):
            f, x = tdsl.op(lambda x: (x * k).sum(0)), np.arange(40).reshape(5, 8)
            assert (f(x) == (x * k).sum(0)).all()
            compiles += f.cache_info().compiles
        print(compiles)
    """
    cache = str(tmp_path)
    dying = start(source, TDSL_CACHE_DIR=cache, DIES="1")
    assert printed(dying) == [] and dying.returncode == 9
    assert len(list(tmp_path.glob("*/*.*-*.tdsl"))) == 1
    together = [start(source, TDSL_CACHE_DIR=cache, DIES="") for _ in range(3)]
    assert 4 <= sum(int(printed(each)[0]) for each in together) <= 12
    assert printed(start(source, TDSL_CACHE_DIR=cache, DIES="")) == ["0"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_in_a_compile_leaves_the_op_usable():
    def softmax(x):
        e = np.exp(x - x.max(-1, keepdims=True))
        return e / e.sum(-1, keepdims=True)

    def call_until(op, last):
        """How many of tdsl's own functions were entered. Python looks for signals at each."""
        entered = 0

        def count(frame, event, argument):
            nonlocal entered
            entered += frame.f_globals.get("__name__", "").startswith("tdsl")
            if entered == last:
                raise KeyboardInterrupt

        before = sys.gettrace()
        sys.settrace(count)
        try:
            op(x)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(before)
        return entered

    x = np.linspace(0, 1, 60).reshape(6, 10)
    with no_disk_cache():
        total = [call_until(tdsl.op(softmax), -1) for _ in range(2)][-1]
        for last in [*np.geomspace(1, total, 12, dtype=int), *range(total, total - 200, -33)]:
            op = tdsl.op(softmax)
            call_until(op, last)
            assert not is_tracing()
            assert_allclose(op(x), softmax(x), rtol=1e-14)


@on_linux
def test_a_cap_on_memory():
    source = """
        import resource
        x, out = np.ones(20_000), np.zeros(2)
        outer = tdsl.op(lambda x: x[:, None] * x)
        inner = tdsl.op(lambda x: np.cumsum(np.cumsum(x[:, None] * x, 0), 1)[::-1].max(0)[:2])
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (300 << 20),) * 2)
        for call in (lambda: outer(x), lambda: inner(x, out=out)):
            try:
                call()
            except MemoryError as error:
                print("GiB" in str(error), out.any())
        tdsl.set_num_threads(1000)  # more than there is room for the stacks of
        x = np.broadcast_to(np.float32(1), (1 << 13, 1 << 14))
        sums = tdsl.op(lambda x: np.exp(x - 1).sum(1))(x)
        print(outer(np.ones(9)).sum(), (sums == 1 << 14).all())
    """
    assert printed(start(source)) == ["True", "False", "True", "False", "81.0", "True"]


@on_linux
def test_memory_is_flat_over_a_million_calls():
    source = """
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        f, x = tdsl.op(lambda x, n: (x * n, np.cumsum(x)[::-1].max())), np.ones(3000)
        small = x[:5]
        for calls in (1000, 1_000_000):
            before = resident()
            for n in range(calls):
                f(small if n % 50 else x, n)
        print(resident() - before)
    """
    assert int(printed(start(source))[0]) < 1 << 20


def test_out_is_an_array_that_the_op_captured():
    table = np.arange(300.0)
    tdsl.op(lambda x: x + table[::-1] + tdsl.asarray(table)[::-1])(np.zeros(300), out=table)
    assert_array_equal(table, 2 * np.arange(300.0)[::-1])

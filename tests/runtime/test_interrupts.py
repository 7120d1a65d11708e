"""Ctrl-C stops work that would never end, and leaves the op as it was."""

import _thread
import signal
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import tdsl
from tdsl.ir.dtypes import INT64
from tdsl.ir.expr.algebra import cast, load
from tdsl.ir.expr.expression import ZERO, axis, constant, symbol, variable
from tdsl.ir.loops.statements import Allocate, Assign, For, If, Store, While
from tdsl.schedule.cpu.target import CpuTarget
from tdsl.schedule.cpu.tuning import CpuTuning
from tests.runtime.drivers import STEP, UNIT, A, N, X, Y
from tests.trust.fences import allocator, fenced_runtime, needs_fences

VALUE, x = variable("value", INT64), np.arange(5)
START, STIR = Assign((VALUE,), (load(X, ZERO),)), Assign((VALUE,), (VALUE * VALUE + 3,))
FINISH = Store(Y, ZERO, VALUE)
FOREVER = 1 << 60


@contextmanager
def interrupted():
    """The timer's thread needs the GIL, so this also shows that the call gives it up."""
    timer = threading.Timer(0.05, _thread.interrupt_main)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job may ignore it
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            yield
    finally:
        timer.join()
        signal.signal(signal.SIGINT, before)


def stirred(turns):
    value = 0
    for _ in range(turns):
        value = (value * value + 3) % 2**64
    return value


def check(op):
    op(x, 0)
    with interrupted():
        op(x, FOREVER)
    assert op(x, 3)[0] == stirred(3)


def test_a_loop_of_launches(drivers):
    stir = drivers.launch([Store(Y, ZERO, load(Y, ZERO) * load(Y, ZERO) + 3)])
    check(drivers.op([Store(Y, ZERO, load(X, ZERO)), For(STEP, N, (stir,))], 1))


def test_a_loop_in_the_driver_that_launches_nothing(drivers):
    check(drivers.op([START, For(STEP, N, (STIR,)), FINISH], 1))


COUNT = variable("count", INT64)
LOOPS = {
    "counted": [For(STEP, N, (STIR,))],
    "while": [
        Assign((COUNT,), (cast(N, INT64),)),
        While(COUNT > 0, (STIR, Assign((COUNT,), (COUNT - 1,)))),
    ],
    "short loops, nested": [For(STEP, N, (For(symbol("once"), constant(1), (STIR,)),))],
    "long turns": [For(STEP, N, (For(axis("k", N), (N >> 38) + 1, (STIR,)),))],
}


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_inside_a_kernel(on_cpu, loop, optimize):
    check(on_cpu.op([on_cpu.launch([START, *LOOPS[loop], FINISH], optimize=optimize)], 1))


def test_a_loop_that_a_worker_is_left_in(on_cpu, threads):
    threads(2)
    pause = For(STEP, constant(3_000_000), (STIR,)), Store(Y, UNIT + 1, VALUE)
    last = If(UNIT.equals(1), (*LOOPS["counted"], FINISH), pause)
    check(on_cpu.op([on_cpu.launch([START, last], 2, 10**6)], 2))


@pytest.mark.parametrize("number", [1, 3])
@pytest.mark.parametrize("axis", [1, None], ids=["many units", "few units"])
def test_one_long_parallel_kernel(threads, number, axis):
    threads(number)
    op, a = tdsl.op(lambda a: np.sin(a[:, None] * a).sum(axis)), np.linspace(0, 1, 4_000_000)
    op.compile(a[:9000]), op.compile(a)
    with interrupted():
        op(a)
    np.testing.assert_allclose(op(a[::4000].copy()), op.__wrapped__(a[::4000]))


def test_polling_changes_no_result(monkeypatch):
    def function(a):
        return np.sin(a[:, None] * a).sum(), (a * a).cumsum()

    a = np.linspace(0, 1, 3000)
    expected = tdsl.op(function)(a)
    monkeypatch.setattr(CpuTarget, "tuning", CpuTuning(long_unit_cycles=1))
    program = tdsl.op(function).compile(a)
    assert "fuel" in program.ir("llvm")
    assert all(map(np.array_equal, program(a), expected))


def test_a_handler_that_returns_lets_the_call_go_on(on_cpu):
    given = x.copy()
    op = on_cpu.op([While(load(X, ZERO).equals(0), ()), START, FINISH], 1)
    op.compile(given, 0)
    before = signal.signal(signal.SIGINT, lambda *_: given.fill(7))
    try:
        threading.Timer(0.05, _thread.interrupt_main).start()
        assert op(given, 0)[0] == 7
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_process_exits_while_another_thread_is_in_a_long_call(run_script):
    source = """
        import threading, time
        op, a = tdsl.op(lambda a: np.sin(a[:, None] * a).sum()), np.ones(4_000_000)
        threading.Thread(target=op.compile(a), args=(a,), daemon=True).start()
        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)
        last = Slow()
        time.sleep(0.1)
    """
    assert run_script(source, TDSL_NUM_THREADS="3") == ""


@needs_fences
def test_nothing_leaks(on_cpu):
    op = on_cpu.op([Allocate(A, constant(99)), Allocate(Y, constant(8)), While(N > 0, ())], 0)
    with fenced_runtime():
        op(x, 0)
        before = len(allocator().taken)
        with interrupted():
            op(x, 1)
        assert len(allocator().taken) == before

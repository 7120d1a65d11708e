"""The state of one running call, and how it is stopped: by a failure, or by a signal."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tdsl.runtime.native import interfaces as c
from tdsl.runtime.native.words import (
    Record,
    Value,
    Word,
    native,
    repeat,
    return_,
    return_if,
    static_bytes,
    when,
)

RAISED, NOT_STOPPED = -1, (1 << 63) - 1  # values of `last_unit`
_MILLISECONDS_BETWEEN_SIGNAL_CHECKS = 50  # each may wait 5 ms for the GIL


class Run(Record):
    """It starts with the fields that generated code reads."""

    services: Word
    bindings: Word
    is_stopped: Word
    scratch: Word
    direct_work: Word
    handler: Word  # does what only Python can: see runtime/services.py
    is_timed: Word
    threads: Word
    scratch_bytes: Word  # for all threads
    reserved: Word  # the block of the temporaries and the first scratch
    grown_scratch: Word
    work: Word  # since the last poll
    thread_state: Word  # set while the GIL is released
    last_unit: Word  # later units need not run; RAISED once a Python exception is set
    lock: Word  # over `last_unit` and the failure
    next_check: Word
    failure: Word  # its number, and then its values
    first: Word
    second: Word
    third: Word


@contextmanager
def holding_gil(run: Run) -> Iterator[None]:
    with when(run.thread_state):
        c.acquire_gil(run.thread_state)
    yield
    with when(run.thread_state):
        c.release_gil()


@native
def fail(record: Word, unit: Word, number: Word, first: Word, second: Word, third: Word) -> None:
    run = Run(record)
    with repeat() as leave_if:
        leave_if(run.address_of("lock").atomic("xchg", 1) == 0)
    with when(unit < run.last_unit):
        run.set(last_unit=unit, is_stopped=1)
        run.set(failure=number, first=first, second=second, third=third)
    run.address_of("lock").atomic("xchg", 0)


@native
def ask_python(record: Word, request: Word, words: Word) -> Value:
    """Needs the GIL. Gives the handler's answer, or stops the call if that raises."""
    boxed = c.new_int(request), c.new_int(words)
    with when((boxed[0] != 0) & (boxed[1] != 0)):
        answer = c.call_python(Run(record).handler, *boxed)
        c.drop(boxed[0])
        c.drop(boxed[1])
        with when(answer):
            value = c.int_value(answer, c.stack_words(1))
            c.drop(answer)
            return_(value)
    fail(record, RAISED, 0, 0, 0, 0)
    return 0


@native
def poll(record: Word, unit: Word) -> Value:
    """Whether to stop. A call that comes here is long enough to let other threads have the GIL."""
    run = Run(record)
    return_if(unit > run.address_of("last_unit").load_atomic(), 1)
    with when(run.thread_state == 0):
        run.thread_state = c.release_gil()
        return_(0)
    # Only the main thread handles signals. At exit, another would end on asking for the GIL.
    return_if(c.thread_id() != static_bytes("tdsl_main_thread", 8)[0])
    now = c.milliseconds()
    return_if(now < run.next_check)
    with when(run.next_check), holding_gil(run), when(c.check_signals()):
        fail(record, RAISED, 0, 0, 0, 0)
    run.next_check = now + _MILLISECONDS_BETWEEN_SIGNAL_CHECKS
    return unit > run.last_unit

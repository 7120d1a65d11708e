"""The worker threads, which never touch the interpreter.

A launch gives each thread the same contiguous range of units as last time, so its data is still in
that core's cache. A thread that runs out takes units from the others' ranges. The caller works
too, and waits only for workers that have come in, so one that is slow to wake costs nothing.

The pool serves one launch at a time. A caller that finds it busy runs its launch alone.
"""

from __future__ import annotations

from tdsl.runtime.native import interfaces as c
from tdsl.runtime.native.runs import Run, poll
from tdsl.runtime.native.words import (
    Record,
    Value,
    Variable,
    Word,
    count,
    float_mode,
    greatest,
    least,
    native,
    pause,
    repeat,
    return_,
    return_if,
    select,
    set_float_mode,
    static_bytes,
    when,
)

MOST_THREADS = 1024
CYCLES_PER_THREAD = 8_000  # less than this is done before another thread could help
_CYCLES_PER_CLAIM = 4_000  # a claim may miss the cache, so it has to be worth that
_MOST_CYCLES_PER_CLAIM = 30_000_000  # Ctrl-C is noticed between claims
_MICROSECONDS_ASLEEP = 50_000  # and by a caller that waits for the workers
_SPINS = 8_192  # 0.1 to 0.4 ms, which bridges the Python between two calls
_SPINS_PER_YIELD = 256
_SPARE_BYTES = 48 << 20  # that stacks must leave under a cap on memory, or LLVM would abort
_OPEN, _ONE_INSIDE = 1, 2


class Pool(Record):
    threads: Word  # how many to use, the caller included
    seats: Word  # how many are ready; seat 0 is the caller's
    busy: Word


class Job(Record):
    door: Word  # _OPEN, plus _ONE_INSIDE for each worker that may read the rest
    function: Word
    arguments: Word
    scratch: Word
    scratch_bytes: Word
    threads: Word
    least_claim: Word
    most_claim: Word
    float_mode: Word  # the caller's
    run: Word


class Seat(Record, size=128):  # cache lines of its own
    calls: Word  # how many times the thread has been called to work
    next_unit: Word
    stop_unit: Word
    is_asleep: Word
    lock: Word  # always held, but for the moment of waking


JOB_OFFSET = 128  # in the same memory as Pool, so that a forked child resets both


def pool() -> Pool:
    return Pool(static_bytes("tdsl_pool", JOB_OFFSET + Job.SIZE))


def _job() -> Job:
    return Job(pool().address + JOB_OFFSET)


def _seat(number: Value) -> Seat:
    return Seat(static_bytes("tdsl_seats", MOST_THREADS * Seat.SIZE), number)


@native
def wait_for_change(number: Word, address: Word, old: Word) -> None:
    """Spin, then sleep until woken. It may return early."""
    for spin in count(_SPINS):
        return_if(address.load_atomic() != old)
        pause()
        # An idle worker may be on the caller's core. The caller keeps its own, to return promptly.
        with when((number != 0) & ((spin & (_SPINS_PER_YIELD - 1)) == _SPINS_PER_YIELD - 1)):
            c.yield_core()
    seat = _seat(number)
    seat.address_of("is_asleep").atomic("xchg", 1)
    with when(address.load_atomic() != old):
        # Whoever clears the flag decides: if a waker did, its unlock has to be used up.
        return_if(seat.address_of("is_asleep").atomic("xchg", 0))
    with repeat() as leave_if:
        leave_if(c.lock(seat.lock, select(number, -1, _MICROSECONDS_ASLEEP), 0))
        poll(_job().run, 0)


@native
def wake(number: Word) -> None:
    seat = _seat(number)
    is_asleep = seat.address_of("is_asleep")
    with when(is_asleep.load_atomic()), when(is_asleep.atomic("xchg", 0)):
        c.unlock(seat.lock)


@native
def take_part(number: Word) -> None:
    job = _job()
    threads, scratch = job.threads, job.scratch + number * job.scratch_bytes
    # Waking costs a system call, so the threads share it, as a tree.
    for child in count(least(2 * number + 3, threads), 2 * number + 1):
        _seat(child).address_of("calls").atomic("add", 1)
        wake(child)
    for turn in count(number + threads, number):
        owner = _seat(select(turn < threads, turn, turn - threads))
        stop, next_unit = owner.stop_unit, owner.address_of("next_unit")
        with repeat() as leave_if:
            left = stop - next_unit.load_atomic()
            leave_if(left <= 0)
            claim = least(greatest(left >> 2, job.least_claim), job.most_claim)
            first = next_unit.atomic("add", claim)
            leave_if((first >= stop) | (first > Run(job.run).last_unit))
            job.function(job.arguments, first, least(first + claim, stop), scratch)
            with when(claim == job.most_claim):
                poll(job.run, 0)


@native
def worker(number: Word) -> None:
    calls, door = _seat(number).address_of("calls"), _job().address_of("door")
    with repeat():
        seen = calls.load_atomic()
        with repeat() as leave_if:
            state = door.load_atomic()
            leave_if((state & _OPEN) == 0)
            entered = door.replace_atomic(state, state + _ONE_INSIDE)
            with when(entered):
                with when(number < _job().threads):
                    with when(float_mode() != _job().float_mode):
                        set_float_mode(_job().float_mode)
                    take_part(number)
                with when(door.atomic("sub", _ONE_INSIDE) == _ONE_INSIDE):
                    wake(0)  # the last one out after the door closed
            leave_if(entered)
        wait_for_change(number, calls, seen)


@native
def prepare_seats(threads: Word) -> None:
    """Needs the GIL. If the system refuses a thread, the pool makes do with those that it has."""
    return_if(threads <= pool().seats)
    spare = c.malloc(_SPARE_BYTES)
    add_seats(threads)
    c.free(spare)


@native
def add_seats(threads: Word) -> None:
    state = pool()
    for number in count(threads, state.seats):
        seat = _seat(number)
        seat.address_of("is_asleep")[0], seat.lock = 0, c.new_lock()
        return_if(seat.lock == 0)
        c.lock(seat.lock, 0, 0)
        with when(number), when(c.start_thread(worker.address, number) == -1):
            state.threads = number
            return_()
        state.address_of("seats").atomic("add", 1)


@native
def share_out(
    run: Word,
    function: Word,
    arguments: Word,
    units: Word,
    work: Word,
    most_threads: Word,
    scratch_bytes: Word,
) -> None:
    """Run the units of one kernel. The run has `scratch_bytes` for each of `most_threads`."""
    state, job, scratch = pool(), _job(), Run(run).scratch
    threads = least(least(most_threads, state.address_of("seats").load_atomic()), units)
    is_alone, most_claim = Variable(1), Variable(units)
    with when(work > _MOST_CYCLES_PER_CLAIM):
        most_claim.value = greatest(units // (work // _MOST_CYCLES_PER_CLAIM), 1)
    with when(threads > 1):
        is_alone.value = state.address_of("busy").atomic("xchg", 1)
    with when(is_alone.value):
        done = Variable(0)
        with repeat():
            stop = least(done.value + most_claim.value, units)
            function(arguments, done.value, stop, scratch)
            return_if(stop == units)
            return_if(poll(run, stop))
            done.value = stop

    job.function, job.arguments, job.threads = function, arguments, threads
    job.scratch, job.scratch_bytes, job.run = scratch, scratch_bytes, run
    job.least_claim = greatest(units // (work // _CYCLES_PER_CLAIM), 1)
    job.most_claim, job.float_mode = most_claim.value, float_mode()
    share = units // threads
    extra = units - share * threads
    for number in count(threads):
        seat, first = _seat(number), number * share + least(number, extra)
        seat.next_unit, seat.stop_unit = first, first + share + (number < extra)
    door = job.address_of("door")
    door.atomic("add", _OPEN)
    take_part(0)
    door.atomic("sub", _OPEN)
    with repeat() as leave_if:
        inside = door.load_atomic()
        leave_if(inside == 0)
        wait_for_change(0, door, inside)
    state.address_of("busy").atomic("xchg", 0)

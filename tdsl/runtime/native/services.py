"""Running a driver, and the services that it calls: on this machine's cores, or through Python."""

from __future__ import annotations

from tdsl.codegen.services import BLOCK_FIELDS, LARGEST_BLOCK, REQUESTS, SERVICES
from tdsl.runtime.native import interfaces as c
from tdsl.runtime.native import memory, pool, tables
from tdsl.runtime.native.runs import (
    NOT_STOPPED,
    RAISED,
    Run,
    ask_python,
    fail,
    holding_gil,
    poll,
)
from tdsl.runtime.native.tables import Driver
from tdsl.runtime.native.words import (
    Native,
    Value,
    Variable,
    Word,
    count,
    greatest,
    least,
    native,
    return_,
    return_if,
    select,
    when,
)

_MOST_CYCLES = 1 << 48


def _ask(record: Word, request: str, *words: Value) -> Word:
    return ask_python(record, REQUESTS.index(request), c.stacked(*words))


def _aligned(size: Word) -> Word:
    """Sizes that are out of all reason stay so, and cannot wrap when they are added up."""
    return (least(greatest(size, 0), LARGEST_BLOCK) + 63) & -64


def _for_threads(threads: Word, size: Word) -> Word:
    return select(size >> 46, LARGEST_BLOCK, threads * size)


def _threads_for(run: Run, work: Word) -> Word:
    return greatest(least(run.threads, work // pool.CYCLES_PER_THREAD), 1)


@native
def reserve(record: Word, size: Word, scratch_bytes: Word, work: Word) -> Word:
    run = Run(record)
    run.scratch_bytes = _for_threads(_threads_for(run, work), _aligned(scratch_bytes))
    with when(run.scratch_bytes + size):
        allocate(record, run.address_of("reserved"), run.scratch_bytes + size, 0)
    run.scratch = run.reserved
    return run.reserved + run.scratch_bytes


@native
def allocate(record: Word, slot: Word, size: Word, keeps: Word) -> None:
    old, room = slot[0], Variable(0)
    with when(old):
        room.value = memory.size_of(old)
        return_if(size <= room.value)
    with holding_gil(Run(record)):
        slot[0] = memory.take(0, greatest(size, 2 * room.value))
        with when(keeps & (slot[0] != 0)):
            c.copy(slot[0], old, room.value)
        memory.give_back(0, old, 0)
        with when(slot[0] == 0):
            _ask(record, "no_memory", size)


@native
def launch(record: Word, block: Word, number: Word) -> None:
    run = Run(record)
    function, units, estimate, size = (block[n] for n in range(4))
    with when((units > 0) & (run.is_stopped == 0)):
        work = select(estimate < 0, _MOST_CYCLES, least(estimate, _MOST_CYCLES))
        threads, scratch_bytes = _threads_for(run, work), _aligned(size)
        needed = _for_threads(threads, scratch_bytes)
        with when(needed > run.scratch_bytes):
            allocate(record, run.address_of("grown_scratch"), needed, 0)
            return_if(run.is_stopped)
            run.scratch, run.scratch_bytes = run.grown_scratch, needed
        with (
            when(least(threads, pool.pool().threads) > greatest(pool.pool().seats, 1)),
            holding_gil(run),
        ):
            pool.prepare_seats(threads)
        run.work += work
        with when(run.work >= 2 * pool.CYCLES_PER_THREAD):
            run.set(work=0)
            return_if(poll(record, 0))
        arguments = block + 8 * len(BLOCK_FIELDS)
        pool.share_out(record, function, arguments, units, work, threads, scratch_bytes)
    with when(run.is_timed):
        mark_time(record, number)


@native
def mark_time(record: Word, number: Word) -> None:
    with when(Run(record).is_stopped == 0), holding_gil(Run(record)):
        _ask(record, "mark_time", number)


@native
def call(record: Word, number: Word, words: Word) -> None:
    with holding_gil(Run(record)):
        _ask(record, "call", number, words)


def _forwarded(name: str) -> Native:
    """A service that leaves everything to the handler. Words that were not passed are not used."""

    def service(record: Word, first: Word, second: Word, third: Word) -> Word:
        with when(Run(record).is_stopped == 0):
            answer = _ask(record, name, first, second, third)
            return_(answer | Run(record).is_stopped)
        return Word("1")

    service.__name__ = f"forward_{name}"
    return Native(service)


_OWN = {each.body.__name__: each for each in (reserve, launch, allocate, poll, fail, call)}
LOCAL = [_OWN.get(name, fail) for name in SERVICES]  # a local driver reads and writes by itself
REMOTE = [fail if name == "fail" else _forwarded(name) for name in SERVICES]


@native
def run_driver(description: Word, frame: Word, record: Word) -> Word:
    """Whether the program ran to its end; if not, an exception is set."""
    driver, run = Driver(description), Run(record)
    for word in range(Run.index("failure")):
        record[word] = 0
    run.services, run.bindings, run.handler = driver.services, driver.bindings, driver.handler
    run.threads = frame[tables.THREADS_SLOT]
    run.set(last_unit=NOT_STOPPED, direct_work=2 * pool.CYCLES_PER_THREAD)
    with when(driver.is_timed):
        run.set(is_timed=1, direct_work=0)
        for _ in count(3):  # one warms the clock up, and the others show what it costs
            mark_time(record, -1)
    driver.function(frame, record)
    with when(run.thread_state):
        c.acquire_gil(run.thread_state)
    return_if(run.is_stopped == 0, 1)
    with when(run.last_unit != RAISED):
        c.clear_error()  # a library's loop may have set its own
        ask_python(record, REQUESTS.index("fail"), run.address_of("failure"))
    return Word("0")


@native
def release_run(description: Word, frame: Word, record: Word) -> None:
    driver, run = Driver(description), Run(record)
    error = c.stack_words(3)
    with when(run.is_stopped):  # NumPy's allocator may be one that runs Python
        c.fetch_error(error, error + 8, error + 16)
    for slot in count(driver.stop_owned, driver.first_owned):
        memory.give_back(0, frame[slot], 0)
    with when(run.reserved | run.grown_scratch):
        memory.give_back(0, run.grown_scratch, 0)
        memory.give_back(0, run.reserved, 0)
    with when(run.is_stopped):
        c.restore_error(error[0], error[1], error[2])

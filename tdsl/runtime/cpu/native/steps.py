"""Running the steps of a program whose frame is filled."""

from __future__ import annotations

from tdsl.runtime.cpu.native import interfaces as c
from tdsl.runtime.cpu.native import memory, pool, tables
from tdsl.runtime.cpu.native.tables import Region, Step, Table
from tdsl.runtime.cpu.native.words import (
    Value,
    Variable,
    Word,
    count,
    greatest,
    least,
    native,
    repeat,
    return_,
    return_if,
    select,
    when,
)

_CYCLES_BETWEEN_SIGNAL_CHECKS = 50_000_000  # each may wait 5 ms for the GIL
_MOST_CYCLES = 1 << 48


def _work(step: Step, frame: Word) -> Word:
    work = frame[step.work_slot]
    return select(work < 0, _MOST_CYCLES, least(work, _MOST_CYCLES))


def _aligned(size: Word) -> Word:
    """Sizes that are out of all reason stay so, and cannot wrap when they are added up."""
    return (least(greatest(size, 0), memory.LARGEST_BLOCK) + 63) & -64


@native
def run_steps(record: Word, frame: Word) -> Value:
    """Whether the program ran to its end; if not, an exception is set."""
    table = Table(record)
    total_work, scratch_needed, threads_needed = Variable(0), Variable(0), Variable(1)
    for n in count(table.step_count):
        step = Step(table.steps, n)
        work = _work(step, frame)
        total_work.value += work
        threads_needed.value = greatest(threads_needed.value, work // pool.CYCLES_PER_THREAD)
        scratch_needed.value = greatest(scratch_needed.value, frame[step.scratch_bytes_slot])
    threads = least(threads_needed.value, frame[tables.THREADS_SLOT])
    scratch_bytes = _aligned(scratch_needed.value)

    size = Variable(select(scratch_bytes >> 46, memory.LARGEST_BLOCK, threads * scratch_bytes))
    for n in count(table.region_count):
        region = Region(table.regions, n)
        frame[region.slot] = size.value
        size.value = _aligned(size.value + _aligned(frame[region.bytes_slot]))
    block = Variable(0)
    with when(size.value):
        block.value = memory.take(0, size.value)
        with when(block.value == 0):
            return_(raise_with_number(table.no_memory, size.value))
    for n in count(table.region_count):
        frame[Region(table.regions, n).slot] += block.value
    for n in count(table.constant_count):
        frame[table.constants[2 * n]] = table.constants[2 * n + 1]

    thread_state = Variable(0)
    with when(total_work.value >= 2 * pool.CYCLES_PER_THREAD):
        with when(threads > 1):
            pool.prepare_seats(threads)
        thread_state.value = c.release_gil()
    position, work_since_check = Variable(0), Variable(0)
    is_interrupted, arguments = Variable(0), frame + 8 * table.staging_slot
    with repeat() as leave_if:
        leave_if(position.value == table.step_count)
        with when(work_since_check.value > _CYCLES_BETWEEN_SIGNAL_CHECKS):
            c.acquire_gil(thread_state.value)
            is_interrupted.value, work_since_check.value = c.check_signals(), 0
            thread_state.value = c.release_gil()
            leave_if(is_interrupted.value)
        step = Step(table.steps, position.value)
        for n in count(step.argument_count):
            arguments[n] = frame[step.argument_slots[n]]
        with when(step.function == 0):
            leave_if(arguments[0].load_narrow(8))
        with when(step.function):
            units, work = frame[step.units_slot], _work(step, frame)
            pool.launch(step.function, arguments, units, work, threads, block.value, scratch_bytes)
            work_since_check.value += work
        position.value += 1
    with when(thread_state.value):
        c.acquire_gil(thread_state.value)
    with when(block.value):
        memory.give_back(0, block.value, 0)
    return_if(position.value == table.step_count, 1)
    with when(is_interrupted.value == 0):
        raise_with_number(table.abort, position.value)
    return 0


@native
def raise_with_number(function: Word, number: Word) -> None:
    boxed = c.new_int(number)
    with when(boxed):
        c.drop(c.call_python(function, boxed))
        c.drop(boxed)

"""One native call for a whole program: find the variant, allocate, launch and return.

Both entry points are Python builtins of `(variants, out, *leaves)`. `variants` is a list of tuples
that start with an array holding a Table. They return NotImplemented if none fits the leaves.
"""

from __future__ import annotations

from tdsl.runtime.native import interfaces as c
from tdsl.runtime.native import memory, pool, tables
from tdsl.runtime.native.runs import Run
from tdsl.runtime.native.services import release_run, run_driver
from tdsl.runtime.native.tables import Leaf, Result, Table, Watch
from tdsl.runtime.native.words import (
    Value,
    Variable,
    Word,
    count,
    native,
    repeat,
    return_,
    return_if,
    select,
    stack_words,
    when,
)

_LARGE_RESULT_BYTES = 16 << 10  # from here on alignment and reuse pay for switching handlers


def _is_array(value: Word) -> Word:
    return c.type_of(value) == c.python_object("ndarray")


@native
def read_leaf(record: Word, value: Word, frame: Word) -> Word:
    """Whether `value` is of the kind that the variant was compiled for; if so, fill its slots."""
    leaf = Leaf(record)
    kind, slots, value_type = leaf.kind, frame + 8 * leaf.slot, c.type_of(value)
    with when(kind == tables.ARRAY):
        with when(value_type == leaf.expected):
            slots[0] = value + c.HEAD
            return_(1)
        return_if(_is_array(value) == 0)
        array, rank = c.Array(value), leaf.rank
        return_if((array.dtype_code != leaf.dtype_code) | (array.rank != rank))
        slots[0] = array.data
        for axis in count(rank):
            extent = array.shape[axis]
            return_if((extent > 1) != ((leaf.long_axes >> axis) & 1))
            slots[1 + axis] = extent
            stride = array.byte_strides[axis] >> leaf.item_shift
            return_if((extent > 1) & (stride << leaf.item_shift != array.byte_strides[axis]))
            slots[1 + rank + axis] = stride
        return_(1)
    with when(kind == tables.EQUAL):
        return_if(value == leaf.expected, 1)
        return_if(value_type != c.type_of(leaf.expected))
        is_equal = c.compare(value, leaf.expected, c.EQUAL)
        with when(is_equal < 0):
            c.clear_error()
        return_(is_equal > 0)
    return_if(value_type != leaf.expected)
    overflow = Variable(0)
    with when(kind == tables.INT):
        slots[0] = c.int_value(value, overflow.address)
    with when(kind == tables.FLOAT):
        slots[0] = c.first_field(value)
    return overflow.value == 0


@native
def passes_guards(record: Word, leaves: Word, frame: Word) -> Word:
    table = Table(record)
    for n in count(table.leaf_count):
        return_if(read_leaf(Leaf(table.leaves, n).address, leaves[n], frame) == 0)
    for n in count(table.watch_count):
        watch = Watch(table.watches, n)
        with when(watch.key):
            return_if(c.dict_item(watch.holder, watch.key) != watch.expected)
        with when(watch.key == 0):
            return_if(watch.holder[0] != watch.expected)
    frame[tables.FRAME_SLOT], frame[tables.FITS_SLOT] = frame, 0
    frame[tables.THREADS_SLOT] = pool.pool().threads
    table.sizes(frame, 0, 1, 0)
    return frame[tables.FITS_SLOT]


@native
def edge(value: Word, item_shift: Word, is_upper: Word) -> Word:
    """The lowest address in an array, or one past the highest."""
    array = c.Array(value)
    found = Variable(array.data)
    for axis in count(array.rank):
        span = (array.shape[axis] - 1) * array.byte_strides[axis]
        found.value += select((span > 0) == is_upper, span, 0)
    return found.value + (is_upper << item_shift)


@native
def may_overlap(first: Word, first_shift: Word, second: Word, second_shift: Word) -> Word:
    return (edge(first, first_shift, 0) < edge(second, second_shift, 1)) & (
        edge(second, second_shift, 0) < edge(first, first_shift, 1)
    )


@native
def is_exposed(record: Word, leaves: Word, value: Word, item_shift: Word, skipped: Word) -> Value:
    """Whether writing to `value` is forbidden, or may change a leaf other than `skipped`."""
    table = Table(record)
    return_if((c.Array(value).flags & c.WRITEABLE) == 0, 1)
    for n in count(table.leaf_count):
        with when(_is_array(leaves[n]) & (n != skipped)):
            other_shift = Leaf(table.leaves, n).item_shift
            return_if(may_overlap(value, item_shift, leaves[n], other_shift), 1)
    return 0


@native
def updates_are_safe(record: Word, leaves: Word) -> Value:
    """Python decides the doubtful cases, and raises if the answer is no."""
    table = Table(record)
    for n in count(table.leaf_count):
        leaf = Leaf(table.leaves, n)
        with when(leaf.is_written):
            may_overlap_itself = (c.Array(leaves[n]).flags & c.CONTIGUOUS) == 0
            with when(
                may_overlap_itself | is_exposed(record, leaves, leaves[n], leaf.item_shift, n)
            ):
                returned = c.call_object(table.check_updates, leaves, table.leaf_count, 0)
                c.drop(returned)
                return_(returned != 0)
    return 1


@native
def can_write_directly(record: Word, leaves: Word, frame: Word, outs: Word) -> Word:
    """Whether the `out` arrays are laid out as the results are, and overlap nothing."""
    table = Table(record)
    for n in count(table.result_count):
        result, value = Result(table.results, n), outs[n]
        return_if(_is_array(value) == 0)
        array, rank, shape = c.Array(value), result.rank, frame + 8 * (result.slot + 2)
        return_if((array.dtype_code != result.dtype_code) | (array.rank != rank))
        return_if((array.flags & c.ALIGNED) == 0)
        for axis in count(rank):
            return_if(array.shape[axis] != shape[axis])
            return_if((shape[axis] > 1) & (array.byte_strides[axis] != shape[rank + axis]))
        return_if(is_exposed(record, leaves, value, result.item_shift, -1))
        for earlier in count(n):
            earlier_shift = Result(table.results, earlier).item_shift
            return_if(may_overlap(value, result.item_shift, outs[earlier], earlier_shift))
        frame[result.slot] = array.data
    return Word("1")


@native
def new_result(record: Word, frame: Word, block: Word) -> Word:
    """A large one takes `block` for its data, unless that is null."""
    result = Result(record)
    slots = frame + 8 * result.slot
    handler = Variable(0)
    with when(slots[1] >= _LARGE_RESULT_BYTES):
        handler.value = c.set_memory_handler(memory.kept().handler)
        return_if(handler.value == 0)
    c.hold(result.dtype)
    shape, strides = slots + 16, slots + 16 + 8 * result.rank
    ndarray = c.python_object("ndarray")
    memory.kept().offered = block
    value = c.new_array(ndarray, result.dtype, result.rank, shape, strides, 0, 0, 0)
    memory.kept().set(offered=0)
    with when(handler.value):
        c.drop(c.set_memory_handler(handler.value))
        c.drop(handler.value)
    with when(value):
        slots[0] = c.Array(value).data
    return value


@native
def late_result(description: Word, record: Word, frame: Word) -> Word:
    """An array takes over a block of the driver's that it half fills, and is otherwise a copy."""
    driver, slots = tables.Driver(description), frame + 8 * Result(record).slot
    source, size = slots[0], slots[1]
    for owner in count(driver.stop_owned, driver.first_owned):
        is_large = (frame[owner] == source) & (size >= _LARGE_RESULT_BYTES) & (size > 0)
        with when(is_large), when(memory.size_of(source) <= 2 * size):
            value = new_result(record, frame, source)
            frame[owner] = select(value, 0, source)
            return_(value)
    value = new_result(record, frame, 0)
    c.copy(slots[0], source, size * (value != 0))
    return value


@native
def run_program(record: Word, frame: Word, items: Word) -> Word:
    """Run the driver, and then make the results that it has sized. On failure, gives 0."""
    table, run = Table(record), stack_words(Run.SIZE // 8)
    is_done = Variable(run_driver(table.driver, frame, run))
    for n in count(table.result_count * table.has_late_results):
        result = Result(table.results, n)
        with when(is_done.value & result.is_late):
            items[n] = late_result(table.driver, result.address, frame)
            is_done.value = items[n] != 0
    release_run(table.driver, frame, run)
    return is_done.value


@native
def fill_results(record: Word, out: Word, frame: Word, results: Word) -> Word:
    """Allocate into the tuple `results`, run, and give what the call returns."""
    table, items = Table(record), c.tuple_items(results)
    for n in count(table.result_count):
        with when(Result(table.results, n).is_late == 0):
            items[n] = new_result(Result(table.results, n).address, frame, 0)
            return_if(items[n] == 0)
    has_out = out != c.python_object("None")
    with when(table.has_late_results):
        return_if(run_program(record, frame, items) == 0)
    with when(has_out):
        returned = c.call_python(table.check_out, out, results)
        c.drop(returned)
        return_if(returned == 0)
    with when(table.has_late_results == 0):
        return_if(run_program(record, frame, items) == 0)
    with when(table.returns_none & (has_out == 0)):
        c.hold(out)
        return_(out)
    with when(has_out | ((table.returns_array | table.returns_tuple) == 0)):
        return_(c.call_python(table.package, out, results))
    for n in count(table.result_count):
        items[n] = c.scalar_if_0d(items[n])
        return_if(items[n] == 0)
    returned = select(table.returns_array, items[0], results)
    c.hold(returned)
    return returned


@native
def run_variant(record: Word, arguments: Word, frame: Word) -> Word:
    table, out, leaves = Table(record), arguments[1], arguments + 16
    table.hits[0] += 1
    with when(table.writes_arguments):
        return_if(updates_are_safe(record, leaves) == 0)
    outs = Variable(select(table.returns_array & _is_array(out), arguments + 8, 0))
    is_tuple = table.returns_tuple & (c.type_of(out) == c.python_object("tuple"))
    with when(is_tuple), when(c.first_field(out) == table.result_count):
        outs.value = c.tuple_items(out)
    with (
        when((outs.value != 0) & table.may_write_out),
        when(can_write_directly(record, leaves, frame, outs.value)),
    ):
        return_if(run_program(record, frame, 0) == 0)
        c.hold(out)
        return_(out)
    results = c.new_tuple(table.result_count)
    return_if(results == 0)
    returned = fill_results(record, out, frame, results)
    c.drop(results)
    return returned


@native
def dispatch(arguments: Word, argument_count: Word, should_run: Word) -> Word:
    variants, position = arguments[0], Variable(0)
    with repeat() as leave_if:
        # Python code may run in this loop and change the list, so the variant is held.
        leave_if(position.value >= c.first_field(variants))
        variant = c.list_items(variants)[position.value]
        table = Table(c.Array(c.tuple_items(variant)[0]).data)
        with when(table.leaf_count == argument_count - 2):
            frame = c.malloc(8 * table.frame_words)
            with when(frame == 0):
                return_(c.no_memory())
            c.hold(variant)
            with when(passes_guards(table.address, arguments + 16, frame)):
                returned = Variable(variant)
                with when(should_run):
                    returned.value = run_variant(table.address, arguments, frame)
                    c.drop(variant)
                c.free(frame)
                return_(returned.value)
            c.free(frame)
            c.drop(variant)
        position.value += 1
    c.hold(c.python_object("NotImplemented"))
    return c.python_object("NotImplemented")


@native
def run(module: Word, arguments: Word, argument_count: Word) -> Word:
    return dispatch(arguments, argument_count, 1)


@native
def find(module: Word, arguments: Word, argument_count: Word) -> Word:
    """The variant that `run` would run."""
    return dispatch(arguments, argument_count, 0)

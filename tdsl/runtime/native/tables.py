"""The tables that describe one compiled variant to the launcher.

A call works in a frame of words, and a field named `slot` is a position in it. The arguments fill
the first slots, and the variant's own `sizes` function checks the guards and sizes the results.
The rest are the driver's.
"""

from __future__ import annotations

from tdsl.runtime.native.words import Record, Word

FRAME_SLOT, THREADS_SLOT, FITS_SLOT, FIRST_LEAF_SLOT = range(4)

# What a leaf of the arguments must be.
ARRAY, INT, FLOAT, EQUAL = range(4)


class Leaf(Record):
    """An array fills its slots with its address, then its extents, then its strides."""

    kind: Word
    slot: Word
    expected: Word  # the object; for a number its type; for a 0-d array its scalar type
    dtype_code: Word
    item_shift: Word  # log2 of the bytes in an element
    rank: Word
    long_axes: Word  # a bit for each axis whose extent is 2 or more
    is_written: Word


class Watch(Record):
    """`holder[key]`, or with no key the word at `holder`, must still be `expected` (0: none)."""

    holder: Word
    key: Word
    expected: Word


class Result(Record):
    slot: Word  # its address, then its bytes, its extents and its strides in bytes
    dtype: Word
    dtype_code: Word
    item_shift: Word
    rank: Word
    is_late: Word  # its shape is known only once the driver has run


class Driver(Record):
    """A variant's driver, and what it runs with."""

    function: Word
    services: Word
    bindings: Word
    handler: Word
    is_timed: Word  # whether the handler marks the time after each launch
    first_owned: Word  # the slots that hold memory which it has allocated
    stop_owned: Word


class Table(Record):
    sizes: Word
    frame_words: Word
    hits: Word  # the address of the op's counter
    leaves: Word
    leaf_count: Word
    watches: Word
    watch_count: Word
    results: Word
    result_count: Word
    has_late_results: Word
    driver: Word
    writes_arguments: Word
    may_write_out: Word  # nothing can stop the call once a result is being written
    returns_none: Word
    returns_array: Word
    returns_tuple: Word
    # Python functions, for what is rare.
    check_updates: Word  # (*leaves)
    check_out: Word  # (out, results)
    package: Word  # (out, results) -> what the call returns

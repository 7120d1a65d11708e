"""Blocks of memory aligned to 64, for large results, temporaries and scratch.

Fresh pages cost more than most kernels, so a few freed blocks are kept for the next call. Results
get theirs through a NumPy memory handler, and so own their data like any other array. As with
NumPy's own cache, the GIL protects all of this.
"""

from __future__ import annotations

from tdsl.codegen.services import LARGEST_BLOCK
from tdsl.runtime.native import interfaces as c
from tdsl.runtime.native.words import (
    Record,
    Variable,
    Word,
    count,
    least,
    native,
    repeat,
    return_,
    return_if,
    static_bytes,
    when,
)

KEPT_BLOCKS, KEPT_BYTES = 16, 256 << 20


class Allocator(Record):
    """NumPy's PyDataMemAllocator."""

    context: Word
    malloc: Word
    calloc: Word
    realloc: Word
    free: Word


class Kept(Record):
    blocks: Word
    bytes: Word
    offered: Word  # a block that the next array is to have, contents and all
    handler: Word  # the capsule that NumPy knows these functions by


def kept() -> Kept:
    return Kept(static_bytes("tdsl_kept", Kept.SIZE))


def _kept_blocks() -> Word:
    """Oldest first."""
    return static_bytes("tdsl_kept_blocks", 8 * (KEPT_BLOCKS + 1))


# The two words before a block hold its size and the address that it was cut from.
_SIZE, _ORIGIN = -1, -2
_MARGIN = 16 + 64 + 8  # for those, for alignment, and to end on a whole word


def size_of(block: Word) -> Word:
    return block[_SIZE]


@native
def withdraw(position: Word) -> Word:
    state, blocks = kept(), _kept_blocks()
    block = blocks[position]
    state.blocks -= 1
    state.bytes -= block[_SIZE]
    for later in count(state.blocks, position):
        blocks[later] = blocks[later + 1]
    return block


@native
def release(block: Word) -> None:
    numpy = Allocator(c.default_allocator())
    numpy.free(numpy.context, block[_ORIGIN], block[_SIZE] + _MARGIN)


@native
def trim(most_blocks: Word) -> None:
    with repeat() as leave_if:
        leave_if((kept().blocks <= most_blocks) & (kept().bytes <= KEPT_BYTES))
        release(withdraw(0))


@native
def take(context: Word, size: Word) -> Word:
    """A block of at least `size` bytes, or null."""
    return_if((size < 0) | (size > LARGEST_BLOCK))
    return_if(kept().offered, kept().offered)
    newest = kept().blocks - 1
    for age in count(newest + 1):  # the newest is the likeliest to be in cache
        spare = _kept_blocks()[newest - age][_SIZE] - size
        with when((spare >= 0) & (spare <= size >> 2)):
            return_(withdraw(newest - age))
    numpy = Allocator(c.default_allocator())
    origin = Variable(numpy.malloc(numpy.context, size + _MARGIN))
    with when(origin.value == 0):
        trim(0)
        origin.value = numpy.malloc(numpy.context, size + _MARGIN)
        return_if(origin.value == 0)
    block = (origin.value + 16 + 63) & -64
    block[_SIZE], block[_ORIGIN] = size, origin.value
    return block


@native
def give_back(context: Word, block: Word, size: Word) -> None:
    return_if(block == 0)
    with when(block[_SIZE] > KEPT_BYTES):
        return_(release(block))
    state = kept()
    _kept_blocks()[state.blocks] = block
    state.blocks += 1
    state.bytes += block[_SIZE]
    trim(KEPT_BLOCKS)


@native
def take_zeros(context: Word, number: Word, item_bytes: Word) -> Word:
    words = (number * item_bytes + 7) >> 3
    block = take(context, words * 8)
    with when(block):
        for position in count(words):
            block[position] = 0
    return block


@native
def resize(context: Word, block: Word, size: Word) -> Word:
    resized = take(context, size)
    with when((resized != 0) & (block != 0)):
        c.copy(resized, block, least(size, block[_SIZE]))
        give_back(context, block, 0)
    return resized


HANDLER_FUNCTIONS = [take, take_zeros, resize, give_back]  # in the order of Allocator's fields

"""Loads and stores of every shape, next to pages that must not be touched."""

import numpy as np
import pytest

from tdsl.codegen.functions import emit_functions
from tdsl.codegen.host import AARCH64, X86_64, processor_for
from tdsl.codegen.machine import assembly
from tdsl.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INDEX, INT32, UINT8
from tdsl.ir.expr.algebra import cast, evaluate, load
from tdsl.ir.expr.expression import TRUE, axis, buffer, constant, lane, symbol
from tdsl.ir.loops.statements import For, Store
from tests.codegen.kernels import build, each_processor, fenced, function_of, run

BASE, STRIDE, COUNT = symbol("base"), symbol("stride"), symbol("count")
OFFSETS = {
    "contiguous": lambda lanes: lanes,
    "reversed": lambda lanes: -lanes,
    "every other": lambda lanes: 2 * lanes,
    "every third, reversed": lambda lanes: -3 * lanes,
    "repeating": lambda lanes: lanes % 3,
    "stretched": lambda lanes: lanes // 3,
    "fixed": lambda lanes: 0,
    "sparse": lambda lanes: 37 * lanes,
    "strided": lambda lanes: STRIDE * lanes,
}
MASKS = {
    "none": lambda lanes: TRUE,
    "scalar": lambda lanes: COUNT > 0,
    "tail": lambda lanes: lanes < COUNT,
    "head": lambda lanes: ~(lanes < COUNT),
    "scattered": lambda lanes: (lanes < COUNT) & (lanes % 3).differs(1),
}
SHAPES = [(FLOAT32, 16), (FLOAT64, 3), (UINT8, 16), (FLOAT16, 5), (BOOL, 1), (INT32, 17)]


def copies(dtype, width, offset, mask):
    """Reads with one access and writes with the same one."""
    source, read, target, written = (buffer(name, dtype) for name in ("a", "b", "c", "d"))
    body = [
        Store(read, lane(width), load(source, offset, mask)),
        Store(target, offset, load(written, lane(width)), mask),
    ]
    return [source, read, target, written, BASE, STRIDE, COUNT], body


@each_processor
@pytest.mark.parametrize("mask_name", MASKS)
@pytest.mark.parametrize("offset_name", OFFSETS)
def test_accesses_touch_only_lanes_that_are_on(processor, offset_name, mask_name):
    rng = np.random.default_rng(0)
    # Each mask and each offset meets every shape, though not in every combination.
    turn = list(OFFSETS).index(offset_name) + list(MASKS).index(mask_name)
    for dtype, width in SHAPES if offset_name == "contiguous" else SHAPES[turn % 3 :: 3]:
        offset, mask = BASE + OFFSETS[offset_name](lane(width)), MASKS[mask_name](lane(width))
        kernel = build(processor, *copies(dtype, width, offset, mask))
        for count in {-(1 << 40), 0, 1, 2, width // 2, width - 1, width, 1 << 40}:
            values = {BASE: 0, STRIDE: -5, COUNT: count}
            on = np.broadcast_to(evaluate(mask, values), width)
            places = np.broadcast_to(evaluate(offset, values), width)[on]
            base = -places.min(initial=1 << 20)
            places = places + base
            data = rng.integers(0, 100, places.max(initial=-1) + 1).astype(dtype.numpy)
            written = rng.integers(0, 100, width).astype(dtype.numpy)
            expected_read, expected_target = np.zeros(width, dtype.numpy), data.copy()
            expected_read[on], expected_target[places] = data[places], written[on]
            for at_end in (False, True):
                source, target = fenced(data, at_end), fenced(data, at_end)
                read = fenced(np.ones(width, dtype.numpy), at_end)
                kernel(source, read, target, fenced(written, at_end), base, -5, count)
                np.testing.assert_array_equal(read, expected_read, f"{dtype} {width} {count}")
                np.testing.assert_array_equal(target, expected_target, f"{dtype} {width} {count}")


@each_processor
@pytest.mark.parametrize(("dtype", "width"), [(FLOAT32, 48), (UINT8, 64), (FLOAT64, 112)], ids=str)
def test_a_masked_loop_stops_at_the_end(processor, dtype, width):
    source, target, position = buffer("a", dtype), buffer("b", dtype), axis("i", COUNT)
    offset = position + lane(width)
    copy = Store(target, offset, load(source, COUNT - 1 - offset, offset < COUNT), offset < COUNT)
    kernel = build(processor, [source, target, COUNT], [For(position, COUNT, (copy,), step=width)])
    for count in (0, 1, width - 1, width, width + 1, 250):
        data = fenced(np.arange(count).astype(dtype.numpy), at_end=False)
        got = fenced(np.zeros_like(data))
        kernel(data, got, count)
        np.testing.assert_array_equal(got, data[::-1])


@each_processor
def test_indices_from_memory(processor):
    places = np.array([5, 0, 5, 9, 1 << 30, 2, 2, 7], np.int32)
    table, index, picked, target = (buffer(name, INT32) for name in "abcd")
    where = cast(load(index, lane(8)), INDEX)
    body = [
        Store(picked, lane(8), load(table, where, where < 10)),
        Store(target, where, cast(lane(8), INT32), where < 10),
    ]
    got, scattered = np.zeros(8, np.int32), fenced(np.full(10, -1, np.int32))
    source = fenced(np.arange(10, 20, dtype=np.int32))
    run(processor, {table: source, index: places, picked: got, target: scattered}, body)
    assert got.tolist() == [15, 10, 15, 19, 0, 12, 12, 17]
    assert scattered.tolist() == [1, -1, 6, -1, -1, 2, -1, 7, -1, 3]


@each_processor
def test_any_nonzero_byte_is_true(processor):
    source, target = buffer("a", BOOL), buffer("b", BOOL)
    data, got = np.array([0, 1, 2, 128], np.uint8), np.zeros(8, np.uint8)
    body = [Store(target, lane(4), load(source, lane(4)))]
    body += [Store(target, constant(4 + at), load(source, constant(at))) for at in range(4)]
    run(processor, {source: data, target: got}, body)
    assert got.tolist() == [0, 1, 1, 1] * 2


@pytest.mark.parametrize("target", [(X86_64, "x86-64"), (X86_64, "haswell"), (AARCH64, "generic")])
def test_emulated_masks_do_not_grow_with_the_lanes(target):
    processor = processor_for(*target)
    function = function_of(*copies(UINT8, 64, BASE + lane(64), lane(64) < COUNT))
    assert assembly(emit_functions([function], processor), processor).count("\n") < 400

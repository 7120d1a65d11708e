"""The bytes that the compiled code copies are those that the estimate counts."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

import tdsl
from tdsl.ir.expr.expression import postorder
from tdsl.ir.loops.statements import For, If, Move
from tdsl.ir.loops.walk import operands
from tests.devices.harness import (
    WORMHOLE,
    Setting,
    compiled,
    integers,
    moves,
    normal,
    poisoned,
    tiled,
)
from tests.devices.test_meshes import FOUR, feed_forward
from tests.devices.test_models import MASKS, attention
from tests.devices.test_properties import PROGRAMS, SEEDS

TOY = tdsl.Device("toy", (3, 2), 512 << 10)
WHOLE_TILES = st.sampled_from([32, 64, 96, 224])


def memory_outside_moves(body):
    for each in (each for each in body if not isinstance(each, Move)):
        yield from (x for x in postorder(operands(each)) if x.op == "buffer" and not x.is_local)
        if isinstance(each, For | If):
            yield from memory_outside_moves(each.body + getattr(each, "otherwise", ()))


def check_moves(program, tensors, element_bytes=4):
    """Give the bytes of each kind. `element_bytes` is that of every tensor that is read."""
    kinds = Counter()
    for (_, counted), estimate in zip(
        moves(program, tensors), program.estimate().kernels, strict=True
    ):
        moved = Counter()
        for (kind, _, memory), count in counted.items():
            moved[kind, memory] += count * (1 if kind == "write" else element_bytes)
            kinds[kind] += count
        expected = Counter()
        for each in estimate.traffic:
            expected["write" if each.is_write else "read", each.memory] += each.bytes
        fetched = Counter({key: n for key, n in moved.items() if key[0] in ("read", "write")})
        assert fetched == expected
        assert estimate.dram_bytes == sum(n for (_, at), n in fetched.items() if "L1" not in at)
        if not kinds["gather"]:
            assert estimate.noc_bytes == sum(n for (_, at), n in moved.items() if at != "own L1")
    return kinds


@settings(max_examples=20, phases=[Phase.generate])
@given(
    st.sampled_from(["product", "shared product", "batched product", "centre", "running"]),
    *[WHOLE_TILES] * 3,
    SEEDS,
    st.sampled_from([1, 1, 2]),
)
def test_random_plans_move_what_they_count(name, m, k, n, seed, chips):
    """Of whole tiles, since the host leaves out the padding that a card would read."""
    m, k, n = (chips * each for each in (m, k, n))
    setting, arrays = Setting(seed, chips), [integers(2, m, k), integers(k, n), integers(m, n)]
    try:
        tensors = [setting.store(each) for each in arrays]
        program = setting.op(PROGRAMS[name]).compile(*tensors)
    except tdsl.ScheduleError:
        assume(False)
    check_moves(program, tensors)
    np.testing.assert_array_equal(program(*tensors).numpy(), PROGRAMS[name](*arrays))
    for function in program._compilation.after("loops")[0].functions:
        assert not list(memory_outside_moves(function.body))


@pytest.mark.parametrize(("dtype", "size"), [("float32", 4), ("bfloat8_b", 1088 / 1024)])
def test_one_core_reads_a_block_and_the_others_get_it_from_that_one(dtype, size):
    a, b = (tdsl.to_device(integers(*x), WORMHOLE, dtype) for x in [(256, 320), (320, 512)])
    kinds = check_moves(compiled(lambda a, b: a @ b, a, b), [a, b], size)
    assert (kinds["read"], kinds["multicast"]) == (768 * 320, 7 * 768 * 320)


def test_collectives_and_shards():
    shapes = [(32, 128), (128, 256), (256, 128)]
    tensors = [tdsl.to_device(integers(*each), FOUR, layout="row_major") for each in shapes]
    program = compiled(feed_forward, *tensors, device=FOUR)
    check_moves(program, tensors)
    crossed = [
        n
        for _, x in moves(program, tensors)
        for k, n in x.items()
        if k[::2] == ("read", "other chips")
    ]
    assert program.estimate().link_bytes == 4 * sum(crossed) * 3 // 4 > 0


def test_masked_blocks_of_attention_are_not_fetched():
    tensors = [poisoned(normal(2, 768, 32), TOY) for _ in range(3)]
    causal, full = (
        check_moves(
            compiled(
                attention(mask), *tensors, device=TOY, schedule=tdsl.Schedule(block=(128, 128))
            ),
            tensors,
        )
        for mask in (MASKS["causal"], lambda i, j: i + j >= 0)
    )
    assert causal["read"] + causal["multicast"] < 0.75 * (full["read"] + full["multicast"])


WINDOWS = {
    "valid": lambda x, w: tdsl.conv2d(x, w),
    "strided": lambda x, w: tdsl.conv2d(x, w, stride=(2, 1)),
    "mostly padding": lambda x, w: tdsl.conv2d(x, w, stride=(2, 1), padding=(16, 0)),
    "dilated": lambda x, w: tdsl.conv2d(x, w, dilation=2, padding=1),
    "pooled": lambda x, w: tdsl.max_pool2d(tdsl.conv2d(x, w), 3, 1, 1) + 1,
}


@pytest.mark.parametrize("name", WINDOWS)
def test_windows_come_from_halos(name):
    arrays = [integers(8, 32, 34, 34), integers(64, 32, 3, 3)]
    tensors = [tdsl.to_device(each, TOY, layout="row_major") for each in arrays]
    program = compiled(WINDOWS[name], *tensors, device=TOY, schedule=tdsl.Schedule(fuse=False))
    np.testing.assert_array_equal(program(*tensors).numpy(), tdsl.op(WINDOWS[name])(*arrays))
    # So much padding reaches back into the image before, and windows are then fetched one by one.
    assert (check_moves(program, tensors)["gather"] > 0) == (name != "mostly padding")


def test_only_halos_cross_between_cores():
    def twice(x, w):
        return tdsl.conv2d(tdsl.conv2d(x, w, padding=1), w, padding=1)

    specs = tiled(16, 64, 64, 64, dtype="bfloat16"), tiled(64, 64, 3, 3, dtype="bfloat16")
    kernels = compiled(twice, *specs).estimate().kernels
    second = [each for each in kernels if each.flops > 1e9][1]
    weights, rim = 64 * 576 * 64 * 2, 2 * 65 * 64 * 2  # a row and a pixel, above and below
    assert second.noc_bytes - weights == 63 * rim

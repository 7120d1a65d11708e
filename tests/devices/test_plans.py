"""Which core does what, what fits, and what a Schedule changes."""

import re

import numpy as np
import pytest

import tdsl
from tdsl import Memory, Schedule
from tdsl.schedule import split_work
from tests.devices.harness import WORMHOLE, compiled, integers, normal, softmax, tiled, writers


def add(a, b):
    return a + b


def product(a, b):
    return a @ b


def test_split_work():
    work = split_work(grid=(8, 8), units=100)
    assert [len(each) for each in work.values()] == [2] * 36 + [1] * 28
    assert (work[0, 1], work[4, 3], work[4, 4]) == (range(2, 4), range(70, 72), range(72, 73))
    assert list(split_work((3, 2), 4, row_wise=True)) == [(0, 0), (1, 0), (2, 0), (0, 1)]
    assert split_work((3, 2), 0) == {}
    for grid, units in [((0, 2), 4), ((2,), 4), ((2, 2), -1), ((2, 2), 2.5)]:
        with pytest.raises(tdsl.ScheduleError):
            split_work(grid, units)


@pytest.mark.parametrize(
    ("shape", "tiles"), [((320, 320), 100), ((2, 3, 33, 5), 12), ((2, 3, 1, 64), 12), ((70,), 3)]
)
def test_a_unit_of_elementwise_work_is_a_tile(shape, tiles):
    (kernel,) = compiled(add, tiled(*shape), tiled(*shape)).kernels
    assert kernel.work == split_work((8, 8), tiles)


def test_circular_buffers_are_two_tiles_deep():
    spec = tiled(64, 64, dtype="bfloat16")
    assert compiled(add, spec, spec).kernels[0].local_bytes == 3 * 2 * 2048


@pytest.mark.parametrize(
    ("a", "b", "name"),
    [
        ((2, 64, 64), (64, 64), "none"),
        ((1, 1), (64, 64), "scalar a"),
        ((1, 64), (1, 1), "scalar b"),
        ((4, 1, 64), (64, 1), "row a, column b"),
        ((64, 1), (64,), "column a, row b"),
        ((1, 64), (64, 64), "row a"),
        ((64, 1), (64, 64), "column a"),
        ((64, 64), (1, 64), "row b"),
        ((3, 64, 64), (3, 64, 1), "column b"),
    ],
)
def test_broadcasts_are_classed_and_never_stored(a, b, name):
    program = compiled(add, tiled(*a), tiled(*b))
    assert f"broadcast in add: {name}\n" in program.ir("scheduled")
    assert len(program.kernels) == 1 and "holds" not in program.ir("scheduled")


@pytest.mark.parametrize(
    ("memory", "core", "rows", "columns"),
    [
        (Memory("l1", "block", (3, 2)), (2, 1), slice(96, None), slice(128, None)),
        (Memory("l1", "block", (3, 2), "column_major"), (1, 0), slice(64, 128), slice(96)),
        (Memory("l1", "height", (3, 2)), (1, 1), slice(128, 160), slice(None)),
        (Memory("l1", "width", (3, 2), "column_major"), (1, 0), slice(None), slice(64, 96)),
    ],
)
def test_a_core_computes_its_own_shard(memory, core, rows, columns):
    tensor = tdsl.to_device(integers(192, 160), WORMHOLE, memory=memory)
    program, shard = compiled(add, tensor, tensor), np.zeros((192, 160), bool)
    shard[rows, columns] = True
    assert (
        writers(program, [tensor, tensor])[core].tobytes()
        == tdsl.to_device(shard, WORMHOLE).tobytes()
    )
    assert (program.estimate().noc_bytes, program.estimate().dram_bytes) == (0, 0)


def test_a_core_owns_a_rectangle_of_a_product():
    a, b = (tdsl.to_device(integers(*shape), "wormhole_n300") for shape in [(448, 40), (40, 256)])
    program, own = compiled(product, a, b, device="wormhole_n300"), np.zeros((448, 256), bool)
    own[3 * 64 : 4 * 64, 5 * 32 : 6 * 32] = True
    assert writers(program, [a, b])[5, 3].tobytes() == tdsl.to_device(own, WORMHOLE).tobytes()


@pytest.mark.parametrize(
    ("m", "n", "kind"),
    [(1024, 1024, "2-D"), (32, 4096, "1-D"), (8192, 256, "1-D"), (1, 4096, "1-D")],
)
def test_products_are_multicast(m, n, kind):
    a, b = tiled(m, 1024, dtype="bfloat16"), tiled(1024, n, dtype="bfloat16")
    program = compiled(product, a, b)
    assert f"{kind} multicast" in program.ir("scheduled")
    assert len(program.kernels[0].work) == 64
    if m > 32:
        assert program.estimate().dram_bytes == a.nbytes + b.nbytes + program.output_specs[0].nbytes


@pytest.mark.parametrize(("shape", "axis"), [((1_000_003,), 0), ((3, 70001), 1), ((70001, 3), 0)])
def test_few_rows_are_split_over_the_cores(shape, axis):
    x = -1 - abs(normal(*shape))
    op = tdsl.op(lambda x: (x.sum(axis), x.argmax(axis)), device=WORMHOLE)
    assert len(op.compile(x).kernels[0].work) == 64
    total, position = op(x)
    np.testing.assert_allclose(total, x.sum(axis, "float64"), rtol=2e-7)
    np.testing.assert_array_equal(position, x.argmax(axis))


@pytest.mark.parametrize(("l1_kilobytes", "passes"), [(1024, 2), (320, 3), (128, 6)])
def test_rows_stay_in_l1_or_are_streamed(l1_kilobytes, passes):
    device, x = tdsl.Device("toy", (2, 3), l1_kilobytes * 1024), normal(200, 2000)
    program = compiled(softmax, x, device=device)
    assert program.kernels[0].local_bytes <= device.l1_bytes
    assert program.estimate().dram_bytes == passes * x.nbytes
    np.testing.assert_allclose(program(x), softmax(x.astype("float64")), rtol=1e-5)


def test_a_schedule_sets_the_grid_the_blocks_and_the_order():
    schedule = Schedule(grid=(3, 2), block=(64, 96), row_wise=True)
    (kernel,) = compiled(add, tiled(320, 320), tiled(320, 320), schedule=schedule).kernels
    assert (kernel.tile, kernel.work) == ((64, 96), split_work((3, 2), 20, row_wise=True))
    assert kernel.local_bytes == 3 * 2 * 64 * 96 * 4
    schedule = Schedule(block=(64, 96), depth=32)
    program = compiled(product, tiled(320, 320), tiled(320, 320), schedule=schedule)
    assert "blocks of 64 x 96 x 32" in program.ir("scheduled")


@pytest.mark.parametrize("device", ["cpu", WORMHOLE])
@pytest.mark.parametrize(
    ("schedule", "kernels"),
    [(Schedule(), 1), (Schedule(cut_after="exp"), 2), (Schedule(fuse=False), 5)],
)
def test_a_schedule_cuts_fusion(device, schedule, kernels):
    x = normal(70, 130)
    program = compiled(softmax, x, device=device, schedule=schedule)
    assert len(program.kernels) == kernels
    np.testing.assert_array_equal(program(x), tdsl.op(softmax, device=device)(x))


@pytest.mark.parametrize(
    ("function", "tile"),
    [(lambda x: x + 1, (7, 50)), (softmax, (7,)), (lambda x: x @ x.T, (7, 50))],
)
def test_blocks_on_the_host(function, tile):
    x = normal(70, 130)
    program = compiled(function, x, device="cpu", schedule=Schedule(block=(7, 50)))
    assert program.kernels[0].tile == tile
    np.testing.assert_array_equal(program(x), tdsl.op(function)(x))


@pytest.mark.parametrize("function", [add, product])
def test_an_overflow_lists_the_buffers_and_a_schedule_that_fits(function):
    specs = tiled(2048, 2048), tiled(2048, 2048)
    with pytest.raises(tdsl.ScheduleError, match=r"buffer a_in0: \d+ bytes") as caught:
        compiled(function, *specs, schedule=Schedule(block=(2048, 1024)))
    assert "test_plans.py" in str(caught.value)
    compiled(function, *specs, schedule=eval(re.search(r"Schedule\(.*\)", str(caught.value))[0]))


def test_an_overflow_gives_the_least_l1_that_fits():
    spec = tiled(256, 256, memory=Memory("l1", "height"))

    def attempt(l1_bytes):
        return compiled(add, spec, spec, device=tdsl.Device("toy", (2, 2), l1_bytes))

    with pytest.raises(tdsl.ScheduleError, match=r"(?s)tensor a: 65536 bytes.*DRAM") as caught:
        attempt(200_000)
    needed = int(re.search(r"l1_bytes=(\d+)", str(caught.value))[1])
    assert attempt(needed).kernels[0].local_bytes == needed - 3 * 65536
    with pytest.raises(tdsl.ScheduleError):
        attempt(needed - 1)


@pytest.mark.parametrize(
    ("device", "options", "message"),
    [
        (WORMHOLE, {"grid": (9, 2)}, r"grid=\(8, 2\) would"),
        (WORMHOLE, {"block": (48, 32)}, r"block=\(64, 32\) would"),
        (WORMHOLE, {"depth": 100}, "depth=128 would"),
        (WORMHOLE, {"block": 64}, "pair"),
        (WORMHOLE, {"cut_after": ["tanh"]}, "it calls divide, exp"),
        ("cpu", {"grid": (1, 1)}, "set_num_threads"),
    ],
)
def test_impossible_requests(device, options, message):
    with pytest.raises(tdsl.ScheduleError, match=message):
        compiled(softmax, tdsl.TensorSpec((64, 64)), device=device, schedule=Schedule(**options))
